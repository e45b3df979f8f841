"""The families that `fuse` takes. A family is the `<name>` of `modeling_<name>.py` in transformers.

No code is written for a family. It stands in `families.toml` because `make families` holds it to "eager".
"""

import tomllib
from importlib import resources
from typing import Any

import torch

_LISTS = tomllib.loads(resources.files(__package__).joinpath("families.toml").read_text())
PACKABLE = frozenset(_LISTS["packable"])  # Their layers mix tokens in attention only, so padding can be dropped.
FAMILIES = PACKABLE | frozenset(_LISTS["padded"])
OWN_CODE = "transformers.models."

_homes: dict[type, str] = {}


def home_of(config: Any) -> str:
    """The name of the family's Python module. It goes by the config's class, as a checkpoint may name another."""
    return _home_of(type(config))


def family_of(config: Any) -> str:
    return home_of(config).rpartition(".modeling_")[2]


@torch.compiler.assume_constant_result
def _home_of(kind: type) -> str:
    if kind not in _homes:
        module = next((base.__module__ for base in kind.__mro__ if base.__module__.startswith(OWN_CODE)), "")
        _homes[kind] = module.replace(".configuration_", ".modeling_")
    return _homes[kind]
