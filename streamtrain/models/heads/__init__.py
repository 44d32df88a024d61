"""One module per head. Each is imported here, so that Keras knows its layers when it loads a model."""

from streamtrain.data.head_kinds import HEAD_KINDS
from streamtrain.models.heads.base import head_class

for _name in HEAD_KINDS:
    head_class(_name)
