"""Small seeded upscalers of spandrel's."""

import torch

from lib_patch.cli.bench.libraries import esrgan, from_spandrel

from . import rungs

BUILDERS = {
    "ESRGAN": lambda: esrgan()(num_blocks=1, num_filters=16),
    "Real-ESRGAN 2x": lambda: esrgan()(in_nc=12, num_blocks=1, num_filters=16, shuffle_factor=2),
    "Compact 3x": lambda: from_spandrel("Compact", "SRVGG").SRVGGNetCompact(num_feat=16, num_conv=8, upscale=3),
    "SPAN": lambda: from_spandrel("SPAN", "span").SPAN(num_in_ch=3, num_out_ch=3, feature_channels=16, img_range=4.0),
    "RealPLKSR": lambda: _real_plksr(dim=16, n_blocks=2, kernel_size=7),
    "RealPLKSR with layer norms 2x": lambda: _real_plksr(dim=16, n_blocks=1, upscaling_factor=2, layer_norm=True),
    "PLKSR": lambda: from_spandrel("PLKSR", "PLKSR").PLKSR(dim=16, n_blocks=1, kernel_size=7),
    "MoSR": lambda: from_spandrel("MoSR", "mosr_arch").MoSR(n_block=2, dim=16),
    "MoSR that averages 2x": lambda: from_spandrel("MoSR", "mosr_arch").MoSR(
        n_block=1, dim=16, upscale=2, upsampler="gps"
    ),
    "RCAN 2x": lambda: from_spandrel("RCAN", "rcan_arch").RCAN(
        scale=2, n_resgroups=1, n_resblocks=2, n_feats=16, reduction=4, rgb_range=2
    ),
    "RealCUGAN 2x": lambda: from_spandrel("RealCUGAN", "upcunet_v3").UpCunet2x(),
}


def _real_plksr(**sizes):
    return from_spandrel("PLKSR", "RealPLKSR").RealPLKSR(**sizes)


def gentle(model):
    rungs.seeded(model)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.ConvTranspose2d) and layer.bias is not None:
            layer.bias.data.abs_()
    return model


class Upscaler(torch.nn.Module):
    """Ends as spandrel's descriptor does. Its result lies around grey, where clamping hides little."""

    def __init__(self, name):
        super().__init__()
        self.model, self.scale = BUILDERS[name]().eval(), int(name[-2]) if name.endswith("x") else 4
        if name.startswith(("RealPLKSR", "PLKSR", "MoSR", "RCAN", "RealCUGAN")):  # these start with weights near 0
            gentle(self.model)
        elif "Compact" not in name:  # which adds its input
            last = [layer for layer in self.model.modules() if isinstance(layer, torch.nn.Conv2d)][-1]
            last.weight.data *= 8
            last.bias.data += 0.5

    def forward(self, x):
        return self.model(x * 1).clamp_(0, 1)  # RCAN edits its input
