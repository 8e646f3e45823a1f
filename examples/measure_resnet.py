"""Measure how many of ResNet-18's predictions a flip or a rotation by 90° changes.

pip install timm
python examples/measure_resnet.py PHOTOS [--budget 800] [--save report.html]

PHOTOS is a folder of images or an .npz file. Their labels are not used, since they need not be
ImageNet's classes. The weights are downloaded from the Hugging Face Hub.
"""

import argparse

import timm
from torch import nn
from torchvision import transforms

import equipact as eq

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos")
parser.add_argument("--budget", type=int, default=800)
parser.add_argument("--save", help="write the report under D(4) here")
options = parser.parse_args()

network = timm.create_model("resnet18.a1_in1k", pretrained=True)
settings = network.pretrained_cfg
model = nn.Sequential(transforms.Normalize(settings["mean"], settings["std"]), network)
images = eq.data.read_images(options.photos, size=224, channels=3)

for group in ("D(1)", "D(4)"):
    contract = eq.presets.image_classifier(group)
    report = eq.measure(model, contract, images, budget=options.budget)
    print(f"{report}\n")
if options.save:
    report.save(options.save)
