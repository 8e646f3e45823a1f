"""Audit timm's trained ResNet-18, with its preprocessing, under flips and quarter turns.

pip install timm scikit-learn
python examples/audit_resnet.py [PHOTO ...] [--save report.html]

Without photographs it takes the two that come with scikit-learn (CC BY 2.0, credited in its
images README). The weights are downloaded from the Hugging Face Hub.
"""

import argparse

import timm
import torch
from sklearn.datasets import load_sample_images
from torch import nn
from torchvision import io, transforms

import equipact as eq

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos", nargs="*")
parser.add_argument("--save", help="write the report under D(4) here")
options = parser.parse_args()

network = timm.create_model("resnet18.a1_in1k", pretrained=True)
settings = network.pretrained_cfg
pipeline = nn.Sequential()
pipeline.resize = transforms.Resize((224, 224))
pipeline.normalise = transforms.Normalize(settings["mean"], settings["std"])
pipeline.network = network

files = options.photos or load_sample_images().filenames
photos = [io.decode_image(file, mode="RGB")[None] / 255 for file in files]

# It was trained with flips, so it is robust to them, which is not the same as invariant.
for group in ("D(1)", "D(4)"):
    report = eq.audit(pipeline, eq.presets.image_classifier(group), photos)
    print(f"{report}\n")
if options.save:
    report.save(options.save)

pipeline.eval()
with torch.no_grad():
    for file, photo in zip(files, photos, strict=True):
        classes = [int(pipeline(eq.image.act(g, photo)).argmax()) for g in eq.D(4).elements()]
        print(f"{sum(c == classes[0] for c in classes)} of 8 poses keep the top class: {file}")
