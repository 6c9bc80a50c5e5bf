"""Checkpoints: one .npz file of plain arrays, with no pickle.

Version 1 holds `tinygrad_bp_version` and `model/<parameter>`. With an optimizer it also holds
`optimizer/kind`, `optimizer/settings/<name>` and `optimizer/state/<parameter>/<name>`.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from ..core.arrays import Array, Shape
from ..core.value import Value, commit
from ..optim import Optimizer
from .layers import Module

if TYPE_CHECKING:
    from zipfile import ZipFile

VERSION = 1
_VERSION_KEY = "tinygrad_bp_version"
_KIND, _SETTINGS, _STATE = "optimizer/kind", "optimizer/settings/", "optimizer/state/"
_MAX_ITEM_BYTES = 1024  # room for the name of an optimizer's class


def save(path: str | os.PathLike[str], model: Module, optimizer: Optimizer | None = None) -> None:
    """Write the model's parameters, and the optimizer's settings and state, to exactly `path`.

    An earlier file there stays whole until the new one is complete on disk.
    """
    _check_arguments(model, optimizer)
    arrays = {key: value._read() for key, value in _values(model, optimizer).items()}
    arrays[_VERSION_KEY] = VERSION
    if optimizer is not None:
        arrays[_KIND] = type(optimizer).__name__
        arrays |= {_SETTINGS + name: setting for name, setting in _settings(optimizer).items()}
    target = os.path.realpath(path)  # a link keeps pointing at the checkpoint
    if not os.path.isdir(folder := os.path.dirname(target)):
        raise FileNotFoundError(f"cannot save {os.fspath(path)}: there is no folder {folder}")
    if os.path.exists(target) and not os.path.isfile(target):
        raise ValueError(f"cannot save {os.fspath(path)}: it is a folder or a device, not a file")
    draft = os.path.join(folder, f".checkpoint-{os.urandom(4).hex()}.tmp")
    try:
        with open(draft, "xb") as file:
            if os.path.isfile(target):
                os.chmod(draft, os.stat(target).st_mode)
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        if os.path.exists(draft):
            os.remove(draft)


def load(path: str | os.PathLike[str], model: Module, optimizer: Optimizer | None = None) -> None:
    """Restore what `save` wrote into a model of the same shape, and an optimizer of the same kind.

    Numbers take the model's dtypes. A file that does not fit is a ValueError, and changes nothing.
    """
    _check_arguments(model, optimizer)
    with _opened(path) as archive:
        keys = {name.removesuffix(".npy") for name in archive.namelist()}
        if _VERSION_KEY not in keys:
            raise ValueError("it is not a tinygrad_bp checkpoint")
        version = _read(archive, _VERSION_KEY, (), "iu")
        if not 1 <= version <= VERSION:
            advice = "; upgrade tinygrad_bp" if version > VERSION else ""
            raise ValueError(f"its format version is {version}, newer or unknown{advice}")
        _match(keys, _values(model, None), "model/", "the model")
        trial, settings = None, {}
        if optimizer is not None:
            settings = _read_settings(archive, keys, optimizer)
            # A setting can be invalid, and can create state (momentum does), so try it on a copy.
            trial = copy.copy(optimizer)
            trial._lr = copy.copy(optimizer._lr)
            trial.state = [dict(state) for state in optimizer.state]
            _configure(trial, settings)
            _match(keys, _values(model, trial), _STATE, "the optimizer")
        arrays = {key: _read_like(archive, key, v) for key, v in _values(model, trial).items()}
    if optimizer is not None:
        _configure(optimizer, settings)
    commit((value, arrays[key]) for key, value in _values(model, optimizer).items())


def _check_arguments(model: Any, optimizer: Any) -> None:
    if not isinstance(model, Module) or not isinstance(optimizer, Optimizer | None):
        raise TypeError("the arguments are a path, an nn.Module and, if you like, an optimizer")
    if optimizer is not None and not set(optimizer.params) <= set(model.parameters()):
        raise ValueError("the optimizer has parameters that are not this model's")


def _values(model: Module, optimizer: Optimizer | None) -> dict[str, Value]:
    """Every value that a checkpoint covers, by its key in the file."""
    names = {param: name for name, param in model.named_parameters()}
    values = {f"model/{name}": param for param, name in names.items()}
    if len(values) != len(names):
        raise ValueError("two parameters of the model have the same dotted name")
    if optimizer is not None:
        for param, state in zip(optimizer.params, optimizer.state, strict=True):
            values |= {f"{_STATE}{names[param]}/{name}": value for name, value in state.items()}
    return values


def _settings(optimizer: Optimizer) -> dict[str, Any]:
    """The public attributes and settable properties that are numbers, or tuples of numbers."""
    kind = type(optimizer)
    properties = [name for name in dir(kind) if getattr(getattr(kind, name), "fset", None)]
    public = {x: getattr(optimizer, x) for x in [*vars(optimizer), *properties] if x[0] != "_"}
    return {
        name: setting
        for name, setting in public.items()
        if all(
            isinstance(number, int | float | np.number)
            for number in (setting if isinstance(setting, tuple) else [setting])
        )
    }


def _read_settings(archive: ZipFile, keys: set[str], optimizer: Optimizer) -> dict[str, Any]:
    if _KIND not in keys:
        raise ValueError("it was saved without an optimizer")
    if (kind := _read(archive, _KIND, (), "U")) != type(optimizer).__name__:
        raise ValueError(f"its optimizer is {kind}, not {type(optimizer).__name__}")
    current = _settings(optimizer)
    _match(keys, {_SETTINGS + name: None for name in current}, _SETTINGS, "the optimizer")
    settings = {}
    for name, setting in current.items():
        found = _read(archive, _SETTINGS + name, np.shape(setting), "fiub")
        if np.isnan(found).any():
            raise ValueError(f"its {name} is NaN")
        settings[name] = tuple(found.tolist()) if found.ndim else found.item()
    return settings


def _configure(optimizer: Optimizer, settings: Mapping[str, Any]) -> None:
    for name, setting in settings.items():
        setattr(optimizer, name, setting)


def _match(keys: set[str], wanted: Mapping[str, Any], prefix: str, owner: str) -> None:
    ours, theirs = ({key for key in group if key.startswith(prefix)} for group in (wanted, keys))
    problems = []
    for who, absent in (("the file", ours - theirs), (owner, theirs - ours)):
        if names := sorted(key.removeprefix(prefix) for key in absent):
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            problems.append(f"{who} lacks {', '.join(names[:5])}{more}")
    if problems:
        raise ValueError("; ".join(problems))


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[ZipFile]:
    """The archive. Whatever is wrong with its contents becomes a ValueError that names it."""
    from zipfile import ZipFile  # slow to import

    with open(path, "rb") as file:
        try:
            with ZipFile(file) as archive:
                yield archive
        except ValueError as error:
            raise ValueError(f"cannot load {os.fspath(path)}: {error}") from error
        except Exception as error:  # damage surfaces as any of a dozen types, from zip to tokenize
            raise ValueError(
                f"cannot load {os.fspath(path)}: it is truncated, damaged or not a checkpoint "
                f"({error})"
            ) from error


def _read(archive: ZipFile, key: str, shape: Shape, kinds: str) -> Array:
    """One array. Its header is checked first, so that nothing oversized is ever allocated."""
    with archive.open(f"{key}.npy") as member:
        if np.lib.format.read_magic(member) != (1, 0):
            raise ValueError(f"{key} has a header that nn.save does not write")
        found, _, dtype = np.lib.format.read_array_header_1_0(member)
        if found != shape:
            raise ValueError(f"{key} has shape {found} in the file, but {shape} here")
        if dtype.kind not in kinds or dtype.itemsize > _MAX_ITEM_BYTES:
            raise ValueError(f"{key} has the wrong dtype, {dtype}")
        member.seek(0)
        array = np.lib.format.read_array(member, allow_pickle=False)
        if member.read(1):  # reading to the end also verifies the checksum
            raise ValueError(f"{key} is longer than its header says")
    return array


def _read_like(archive: ZipFile, key: str, value: Value) -> Array:
    found = _read(archive, key, value.shape, value.dtype.kind)
    with np.errstate(over="ignore"):
        array = found.astype(value.dtype, order="C", copy=False)
    if (np.isinf(array) != np.isinf(found) if array.dtype.kind == "f" else array != found).any():
        raise ValueError(f"{key} holds numbers too large for {value.dtype}")
    return array if array.ndim else array[()]
