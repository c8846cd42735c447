"""The routing rules by name."""

from inspect import signature

from capsnet.errors import CapsnetError
from capsnet.registry import Registry
from capsnet.routing.rule import Routing

RULES: Registry[Routing] = Registry(
    "routing rule",
    Routing,
    "capsnet.routings",
    {
        "dynamic": "capsnet.routing.dynamic:DynamicRouting",
        "uniform": "capsnet.routing.uniform:UniformRouting",
    },
)


def list_routings() -> list[str]:
    """The names that `routing=` and `--routing` take."""
    return RULES.names()


def register_routing(name: str, rule: type[Routing]) -> None:
    """Make a subclass of `Routing` available by name."""
    RULES.register(name, rule)


def create_routing(name: str, options: dict[str, object]) -> Routing:
    rule = RULES.get(name)
    accepted = [p.name for p in signature(rule).parameters.values() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    if "iterations" not in accepted and options.get("iterations") == rule.iterations:
        options = {option: value for option, value in options.items() if option != "iterations"}
    for option in options:
        if option not in accepted:
            raise CapsnetError(
                f"The {name} rule has no option {option}. It takes: {', '.join(accepted) or 'none'}. "
                "Leave the option out, or choose another rule."
            )
    return rule(**options)
