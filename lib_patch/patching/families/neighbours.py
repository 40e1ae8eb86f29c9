"""Functions of popular extensions that are given a UNet's pictures.

Each was read and found to work in either memory layout, so its presence does not turn channels-last off.
"""

from .. import known


class Neighbours(known.Family):
    hosts = "ControlNet@56cec5b2"
    rows = """
neighbour  4690a9c7dabd564a  scripts.hook:forward
neighbour  e6b3da829d47f117  scripts.hook:forward_webui
neighbour  b7cc1adae89ab833  scripts.hook:move_all_control_model_to_cpu
neighbour  add14e386de022af  scripts.hook:hacked_basic_transformer_inner_forward
neighbour  636372dd08d57924  scripts.hook:hacked_group_norm_forward
neighbour  5843fc8579d41c39  lib_free_u.unet:free_u_cat_hijack  FreeU@7568492
neighbour  52a818192f3a3afe  sd_forge_freeu.scripts.forge_freeu:output_block_patch  Forge@dfdcbab6
"""
