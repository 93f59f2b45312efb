"""Memory after each stage of a step under SGD, RMSprop and Adam, and at inference.

SGD keeps no state, RMSprop one copy of the weights' size, and Adam two.

python recipes/step_stages.py [--small]
"""

import sys

import torch
import torch.nn.functional as F
from torchvision.models import resnet18

import lowmem

samples, side = (4, 64) if "--small" in sys.argv else (32, 224)
model = resnet18()
images, classes = torch.randn(samples, 3, side, side), torch.randint(1000, (samples,))

reports = {
    kind.__name__: lowmem.profile(
        model, (images, classes), loss_fn=F.cross_entropy, optimizer=kind(model.parameters(), lr=1e-4)
    )
    for kind in (torch.optim.SGD, torch.optim.RMSprop, torch.optim.Adam)
}
reports["inference"] = lowmem.profile(model, images, inference=True)

print(
    f"{'MiB after':10}"
    + "".join(f"{stage:>10}" for stage in ("set-up", "forward", "backward", "update", "peak"))
)
for name, report in reports.items():
    # Each phase begins with what the one before it left.
    held = [moment.bytes for moment in report.timeline if moment.event == "begin" and moment.phase != "start"]
    cells = "".join(f"{size / 2**20:10.0f}" for size in held)
    print(f"{name:10}{cells:40}{report.peak_bytes / 2**20:10.0f}")
