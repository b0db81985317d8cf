"""A pipeline as JSON, and back again."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from mdpipe import config
from mdpipe._plan.settings import MAX_DEPTH, MAX_WORKERS
from mdpipe._runtime import limits
from mdpipe._tune import saved
from mdpipe._util.checks import check_int
from mdpipe._util.files import write_atomically
from mdpipe.dataset import _plain, _ranks, _sampling, _splitting, _tree
from mdpipe.dataset._dataset import SERIALIZABLE, Dataset, mix, zip
from mdpipe.dataset._graph import Node

VERSION = 1
MAX_FILE_BYTES = 256 * 2**20

_CHANGES: dict[str, Callable[..., Node | None]] = {
    "sample": _sampling.at_source,
    "shard": _ranks.shard,
    "split": _splitting.at_source,
    "window": _ranks.window,
}
_NOT_ARGUMENTS = {
    "changes",
    "op_type",
    "children",
    "version",
    "name",
    "measured",
    "tuned_concurrency",
    *_tree.POOL_KEYS,
}


def serialize(dataset: Dataset, json_filepath: str | os.PathLike[str] = "") -> dict[str, Any]:
    """Return the pipeline as a tree of plain data, and write it to `json_filepath` if that is given.

    It covers the sources that read files, and the built-in ops, samplers and transforms. A Python
    function, or data in memory, is a ValueError that names it.
    """
    if not isinstance(dataset, Dataset):
        raise TypeError(f"dataset must be an mdpipe dataset, not {type(dataset).__name__}")
    tree = {"version": VERSION, **_tree.describe(dataset._node)}
    try:
        _check_loadable(tree, "")
    except ValueError as error:
        raise ValueError(f"Cannot serialize this pipeline: {error}") from None
    if os.fspath(json_filepath):
        write_atomically(json_filepath, json.dumps(tree, indent=2) + "\n")
    return tree


def deserialize(
    input_dict: Mapping[str, Any] | None = None,
    json_filepath: str | os.PathLike[str] | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Make the pipeline that `serialize` wrote or AutoTune saved. No code in the file is ever run.

    AutoTune's pool sizes and depths are fitted to this machine, as by `config.load_autotune`. A
    `concurrency` that was "auto" becomes the number that was found. `storage_options` are never saved:
    give them again here, and they go to each source that had some.
    """
    if (input_dict is None) == (not json_filepath):
        raise ValueError("give either input_dict or json_filepath")
    if input_dict is not None and not isinstance(input_dict, Mapping):
        raise TypeError(f"input_dict must be a dict, not {input_dict!r:.80}; a path goes in json_filepath")
    try:
        document = _read(json_filepath) if json_filepath else dict(input_dict or {})
        return _load(document, storage_options)
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        causes = {KeyError: f"{error} is missing or unknown", RecursionError: "it is nested too deeply"}
        cause = next((text for kind, text in causes.items() if isinstance(error, kind)), error)
        raise ValueError(f"Cannot deserialize {json_filepath or 'input_dict'}: {cause}") from None


def _read(path: str | os.PathLike[str]) -> Any:
    with open(os.fspath(path), "rb") as file:
        large = os.fstat(file.fileno()).st_size > MAX_FILE_BYTES
        text = b"" if large else file.read(MAX_FILE_BYTES)
    if large:
        raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"it is not valid JSON ({error})") from None


def _load(document: Any, options: Mapping[str, Any] | None) -> Dataset:
    if not isinstance(document, dict) or "version" not in document:
        raise ValueError('it has no "version", so mdpipe did not write it')
    if "tree" in document:
        tuned = saved.parse(json.dumps(document).encode(), "in it").pipelines[0]
        _check_loadable(document["tree"], "; build it in code, and call config.load_autotune(path) first")
        settings = config._snapshot()
        budget = limits.detect(settings.cpu_budget, settings.memory_budget, settings.local_ranks)
        return _build(document["tree"], tuned.fit(budget), options)
    if document["version"] != VERSION:
        raise ValueError(f"its version is {document['version']!r:.40}, and this mdpipe reads {VERSION}")
    _check_loadable(document, "")
    return _build(document, {}, options)


def _arguments(tree: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in tree.items() if key not in _NOT_ARGUMENTS}


def _check_loadable(tree: Any, advice: str) -> None:
    if not isinstance(tree, dict) or not isinstance(tree["children"], list):
        raise ValueError('a node of its tree is not an object with a list of "children"')
    for child in tree["children"]:
        _check_loadable(child, advice)
    name = str(tree["op_type"])
    for argument, value in _plain.python_objects(_arguments(tree)):
        raise ValueError(
            f"{argument} of {name} holds the Python function or object {value!r:.80}, "
            f"and JSON can hold only built-in ops{advice}"
        )
    if not tree["children"]:
        _plain.built_in(name, Dataset, "sources")
    elif name not in (*SERIALIZABLE, "Concat", "Mix", "Split", "Zip"):
        raise ValueError(f"the op {name!r:.80} cannot be made from JSON")


def _build(
    tree: dict[str, Any], tuned: Mapping[str, saved.SavedOp], options: Mapping[str, Any] | None
) -> Dataset:
    name, children = tree["op_type"], [_build(child, tuned, options) for child in tree["children"]]
    arguments = _plain.decode_arguments(_arguments(tree))
    if (op := tuned.get(tree.get("name", ""))) and op.concurrency and arguments.get("concurrency") == "auto":
        arguments["concurrency"] = op.concurrency
    if arguments.get("storage_options") and options is not None:
        arguments["storage_options"] = options
    if not children:
        made = _source(_plain.built_in(name, Dataset, "sources")(**arguments), tree.get("changes", ()))
    elif name == "Mix":
        if "schedule" in arguments:
            arguments["weights"] = dict(arguments.pop("schedule"))
        made = mix(children, **arguments)
    elif name == "Zip":
        made = zip(children)
    elif name == "Concat":
        made = children[0].concat(children[1:])
    elif len(children) > 1:
        raise ValueError(f"{name} has {len(children)} children, and takes one")
    elif name == "Split":
        made = children[0]._wrap(_splitting.by_position(children[0]._node, **arguments))
    else:
        method = "padded_batch" if name == "Batch" and "pad_info" in tree else SERIALIZABLE[name]
        made = getattr(children[0], method)(**arguments)
    return made._wrap(_with_pool(made._node, tree, tuned)) if made._node.traits.pooled else made


def _source(source: Dataset, changes: Any) -> Dataset:
    """The ops that a source puts after itself stand in the tree as its parents, so they are left out here."""
    node = next(source._node.walk())
    for change, arguments in changes:
        if (changed := _CHANGES[change](node, **arguments)) is None:
            raise ValueError(f"{node.label} cannot have a {change}")
        node = changed
    return source._wrap(node)


def _with_pool(node: Node, tree: dict[str, Any], tuned: Mapping[str, saved.SavedOp]) -> Node:
    fields: dict[str, Any] = {
        field: check_int(key, tree[key], 1) for key, field in _tree.POOL_KEYS.items() if key in tree
    }
    if op := tuned.get(tree.get("name", "")):
        fields |= {"workers": op.workers, "depth": op.depth}
    limited: dict[str, Any] = {
        field: min(value, MAX_DEPTH if field == "depth" else MAX_WORKERS) for field, value in fields.items()
    }
    return replace(node, pool=node.pool._replace(**limited))
