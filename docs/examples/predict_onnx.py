"""Usage: python predict_onnx.py model.onnx MASK.nii.gz SCAN..., with the scans in the order of the model card."""

import itertools
import json
import sys

import nibabel
import numpy as np
import onnxruntime
from nibabel import orientations

model, output, *paths = sys.argv[1:]
session = onnxruntime.InferenceSession(model)
plan, first = json.loads(session.get_modelmeta().custom_metadata_map["mmsca"]), nibabel.load(paths[0])
stored, trained = nibabel.io_orientation(first.affine), orientations.axcodes2ornt(plan["axes"])
scans = [nibabel.load(path).as_reoriented(orientations.ornt_transform(stored, trained)) for path in paths]
assert np.allclose(scans[0].header.get_zooms(), plan["spacing"], atol=0.01), f"Resample to {plan['spacing']} mm."
volume = np.stack([scan.get_fdata(dtype=np.float32).T for scan in scans])
box = tuple(slice(where.min(), where.max() + 1) for where in volume.any(axis=0).nonzero())
brain, patch = volume[(slice(None), *box)], np.array(plan["patch"])
lacking = np.maximum(patch - brain.shape[1:], 0)
image = np.pad(brain, [(0, 0), *((count // 2, count - count // 2) for count in lacking)])
room = image.shape[1:] - patch
steps = np.ceil(2 * room / patch).astype(int) + 1
total = np.zeros((plan["outputs"], *image.shape[1:]), np.float32)
for start in itertools.product(*(np.linspace(0, end, count).round() for end, count in zip(room, steps, strict=True))):
    total, labels = session.run(None, {"image": image, "start": np.array(start, np.int64), "total": total})
mask = np.zeros(volume.shape[1:], np.uint8)
mask[box] = labels[tuple(map(slice, lacking // 2, lacking // 2 + brain.shape[1:]))]
result = nibabel.Nifti1Image(mask.T, scans[0].affine)
result.as_reoriented(orientations.ornt_transform(trained, stored)).to_filename(output)
