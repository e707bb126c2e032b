from functools import partial

from ft.kernels import group_norm as twin

group_norm = partial(twin.group_norm, parts="c")
