"""Small seeded upscalers of spandrel's."""

import torch

from lib_patch.cli.bench.libraries import esrgan, from_spandrel

BUILDERS = {
    "ESRGAN": lambda: esrgan()(num_blocks=1, num_filters=16),
    "Real-ESRGAN 2x": lambda: esrgan()(in_nc=12, num_blocks=1, num_filters=16, shuffle_factor=2),
    "Compact 3x": lambda: from_spandrel("Compact", "SRVGG").SRVGGNetCompact(num_feat=16, num_conv=8, upscale=3),
    "SPAN": lambda: from_spandrel("SPAN", "span").SPAN(num_in_ch=3, num_out_ch=3, feature_channels=16, img_range=4.0),
}


class Upscaler(torch.nn.Module):
    """Ends as spandrel's descriptor does. Its result lies around grey, where clamping hides little."""

    def __init__(self, name):
        super().__init__()
        self.model, self.scale = BUILDERS[name]().eval(), int(name[-2]) if name.endswith("x") else 4
        if "Compact" not in name:  # which adds its input
            last = [layer for layer in self.model.modules() if isinstance(layer, torch.nn.Conv2d)][-1]
            last.weight.data *= 8
            last.bias.data += 0.5

    def forward(self, x):
        return self.model(x).clamp_(0, 1)
