from streamtrain.data.dataset import Dataset
from streamtrain.formats import open_loader


def read_every_field(path, **options):
    """The first episode. Each field is asked for by name, or an unreadable one would only give a warning."""
    loader = open_loader(path, **options)
    return Dataset(loader, list(loader.load(loader.list_episodes()[0])))[0]
