import sys

from streamtrain.cli.main import main

sys.exit(main())
