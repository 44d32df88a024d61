"""Small Zarr replay buffers, written by the zarr library."""

import json
import zipfile

import numcodecs
import numpy as np
import zarr

ENDS = [5, 8, 12]
ACTION = np.arange(1, 25, dtype=np.float32).reshape(12, 2)
BLOSC = numcodecs.Blosc("zstd", shuffle=numcodecs.Blosc.BITSHUFFLE)


def add(root, node, values, chunks=None, version=2, **options):
    values = np.asarray(values)
    options = ({"compressors": BLOSC} if version == 2 else {}) | options
    zarr.create_array(
        root,
        name=node,
        data=values,
        chunks=chunks or (7, *values.shape[1:])[: values.ndim],
        zarr_format=version,
        overwrite=True,
        config={"write_empty_chunks": True},
        **options,
    )


def write_buffer(root, ends=ENDS, version=2, **arrays):
    add(root, "meta/episode_ends", ends, version=version)
    for name, values in ({"action": ACTION, "state": -ACTION} | arrays).items():
        add(root, f"data/{name}", values, version=version)
    return root


def edit_header(root, node, **entries):
    path = root / node / ".zarray"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def zipped(root, path, top="", method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "a", method) as archive:
        for file in sorted(root.rglob("*")):
            archive.write(file, top + str(file.relative_to(root)))
    return path
