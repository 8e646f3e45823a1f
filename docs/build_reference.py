"""Write docs/api.md from the docstrings, and add new public names to the record of them.

python docs/build_reference.py
"""

import dataclasses
import importlib
import inspect
import json
from pathlib import Path

ROOT = Path(__file__).parents[1]
RECORD = ROOT / "tests/public.json"
MODULES = (
    *("", ".presets", ".testing", ".nn", ".models", ".symmetrize"),
    *(".datacheck", ".dynamics", ".train", ".data", ".interop", ".ssl"),
)
# Of these classes only these methods are public. The others serve Equipact's own packages.
MEMBERS = {
    "Contract": "act_on_inputs act_on_outputs from_dict load save to_dict to_toml",
    "Element": "describe from_dict inverse to_dict",
    "Group": "elements sample",
    "Law": "act",
    "Augment": "forward replay sample statistics original",
    "Learner": "forward features",
    "ImageSet": "batch subset split labelled resized",
    "NBody": "published sample advance forces energy",
    "TensorProductConv": "forward from_e3nn",
    "Run": "load_model new_model",
}
USUAL_MEMBERS = "forward export save load to_dict card step"
# Equipact builds these and users read them, so their attributes are public and their calls are not.
RETURNED = (
    "CostReport DataReport Discovery Evaluation ImageSet Measurement Report RolloutReport Run "
    "Structure SweepPoint"
)
PRIVATE_ATTRIBUTES = "file path recipe rows sketch store thumbnails"


def public_objects():
    """Every public object by its full name. One that is exported twice is listed once."""
    found, seen = {}, set()
    for suffix in MODULES:
        path = "equipact.contracts.presets" if suffix == ".presets" else f"equipact{suffix}"
        module = importlib.import_module(path)
        for name in sorted(module.__all__, key=str.casefold):
            value = getattr(module, name)
            if not inspect.ismodule(value):
                found[f"eq{suffix}.{name}"] = (value, id(value) in seen)
                seen.add(id(value))
    return found


def members(owner):
    if not inspect.isclass(owner):
        return {}
    ours = (base for base in reversed(owner.__mro__) if base.__module__.startswith("equipact"))
    names = [name for base in ours for name in vars(base) if not name.startswith("_")]
    chosen = MEMBERS.get(owner.__name__, USUAL_MEMBERS).split()
    found = {name: getattr(owner, name) for name in chosen if name in names}
    return {name: member for name, member in found.items() if inspect.isroutine(member)}


def attributes(value):
    if not (inspect.isclass(value) and value.__name__ in RETURNED.split()):
        return []
    names = [field.name for field in dataclasses.fields(value)]
    names += [name for name, member in vars(value).items() if isinstance(member, property)]
    return [name for name in names if name[0] != "_" and name not in PRIVATE_ATTRIBUTES.split()]


def parameters(value):
    """Each parameter as it is written in a call's signature, without annotations."""
    is_error = inspect.isclass(value) and issubclass(value, Exception)
    if is_error or not (inspect.isclass(value) or inspect.isroutine(value)):
        return None
    if attributes(value):
        return ["*", *(f"{name}=..." for name in attributes(value))]
    signature = inspect.signature(value)
    bare = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    texts = [f"{p.name}={p.default.__name__}" if _is_code(p.default) else str(p) for p in bare]
    first = next((i for i, p in enumerate(bare) if p.kind is p.KEYWORD_ONLY), None)
    if first is not None and not any(p.kind is p.VAR_POSITIONAL for p in bare):
        texts.insert(first, "*")
    return texts


def _is_code(default):
    return inspect.isroutine(default) or (
        inspect.isclass(default) and default is not inspect.Parameter.empty
    )


def flags(command):
    """A command's arguments in the form of `parameters`: those that need no flag, then the rest."""
    by_kind = {True: [], False: []}
    for argument in command.assemble_argument_collection():
        if argument.show:
            field = argument.field_info
            default = "" if field.required else f"={field.default!r}"
            by_kind[field.is_positional] += [name + default for name in argument.names]
    return [*by_kind[True], "*", *by_kind[False]]


def surface():
    """The parameters of every public name, and the flags of every command and recipe."""
    from equipact.cli import app
    from equipact.cli.train import COMMON_FLAGS, flag_of
    from equipact.train.recipes import RECIPES, find_recipe

    found = {}
    for name, (value, _) in public_objects().items():
        found[name] = parameters(value)
        found |= {f"{name}.{key}": parameters(member) for key, member in members(value).items()}
    for command in (name for name in app if not name.startswith("-")):
        found[f"equipact {command}"] = flags(app[command])
    found["equipact train"] = ["*", *(f"{flag}=..." for flag in COMMON_FLAGS)]
    for recipe in RECIPES:
        settings = sorted(find_recipe(recipe).config_type.model_fields)
        found[f"equipact train {recipe}"] = ["*", *(f"{flag_of(key)}=..." for key in settings)]
    return found


def entry(name, value):
    call = f"`{name}({', '.join(parameters(value))})`"
    if attributes(value):
        call = f"Attributes: {', '.join(f'`{key}`' for key in attributes(value))}."
    prose, prompt, example = inspect.cleandoc(value.__doc__ or "").partition(">>>")
    if prose.startswith(f"{name.rpartition('.')[2]}("):  # a dataclass's generated text
        prose = ""
    parts = [f"### `{name.rpartition('.')[2]}`", call, prose.strip()]
    return [*filter(None, parts), *([f"```pycon\n{prompt}{example}\n```"] if prompt else [])]


def reference():
    parts = [
        "# API reference",
        "Built from the docstrings by `python docs/build_reference.py`. These names are public, "
        "after `import equipact as eq`; everything else is private.",
    ]
    by_module = {}
    for name, (value, repeated) in public_objects().items():
        by_module.setdefault(name.rpartition(".")[0], {})[name] = (value, repeated)
    for module, objects in by_module.items():
        parts.append(f"## `{module}`")
        plain = {name for name, (value, _) in objects.items() if parameters(value) is None}
        if values := [f"`{n.rpartition('.')[2]}`" for n in objects if n in plain or objects[n][1]]:
            parts.append(f"Also here: {', '.join(values)}.")
        for name, (value, repeated) in objects.items():
            if name not in plain and not repeated:
                parts += entry(name, value)
                lines = [
                    f"- `.{key}({', '.join(parameters(member))})` "
                    + " ".join(inspect.cleandoc(member.__doc__ or "").partition("\n\n")[0].split())
                    for key, member in members(value).items()
                ]
                parts += ["\n".join(line.rstrip() for line in lines)] if lines else []
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    (ROOT / "docs/api.md").write_text(reference(), encoding="utf-8")
    record = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    lines = [f" {json.dumps(k)}: {json.dumps(v)}" for k, v in sorted((record | surface()).items())]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
