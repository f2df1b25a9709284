"""What the manual lists is what the code has."""

import ast
import csv
import inspect
import re

import pytest

import oakum
from docs import manual
from docs.manual import ROOT, first_column, quoted, rows, section, sources, text
from oakum.service.settings import OPTIONS
from oakum.testing.launch import DRIVERS

PUBLIC_MODULES = {
    "oakum": "__init__.py",
    "oakum.http": "http/__init__.py",
    "oakum.testing": "testing/__init__.py",
    "oakum.testing.launch": "testing/launch.py",
    "oakum.testing.simulator": "testing/simulator.py",
} | {
    f"oakum.integrations.{path.stem}": path / "__init__.py" if path.is_dir() else path
    for path in (ROOT / "src/oakum/integrations").glob("[!_]*")
}


def python_nodes():
    for path in sources("src/oakum", ".py"):
        yield from ast.walk(ast.parse(path.read_text()))


def native_code():
    return "".join(
        path.read_text() for path in sources("native", ".cpp", ".hpp") if path.parent.name != "tests"
    )


def keywords(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}


def memory_settings():
    """The core lists them when it refuses one."""
    with pytest.raises(ValueError, match="The settings are") as refusal:
        oakum.configure(unheard_of=1)
    return set(re.findall(r"\w+", str(refusal.value).partition("The settings are")[2])) - {"and"}


def test_the_api_page_has_exactly_the_exported_names():
    exported = []
    for module, path in PUBLIC_MODULES.items():
        # Read, not imported, since Ray may be absent.
        names = re.search(r"^__all__ = (\[.*?\])", (ROOT / "src/oakum" / path).read_text(), re.M | re.S)
        assert names, f"{module} has no __all__."
        exported += [f"{module}.{name}" for name in ast.literal_eval(names[1])]
    assert sorted(re.findall(r"^::: (\S+)", text("docs/api.md"), re.M)) == sorted(exported)


def test_every_exported_name_has_a_docstring():
    assert [name for name in oakum.__all__ if not getattr(oakum, name).__doc__] == []


def test_the_settings_page_has_exactly_the_settings():
    memory, guard, service, guard_in_service = (
        set(first_column(section("docs/settings.md", heading)))
        for heading in ("Memory", "Guard", "Service", "Guard options in a service")
    )
    assert memory == memory_settings()
    assert guard == set(keywords(oakum.guard))
    assert service == set(keywords(oakum.Service))
    assert memory | service | guard_in_service == set(OPTIONS)


def test_a_services_defaults_are_the_documented_ones():
    documented = {}
    for names, defaults, _ in rows(section("docs/settings.md", "Service")):
        documented |= zip(quoted(names), defaults.replace("`", "").split(", "), strict=True)
    for name, default in keywords(oakum.Service).items():
        if default is not None:
            assert ast.literal_eval(documented[name]) == default, name


def test_the_settings_page_has_exactly_the_variables():
    code = native_code() + "".join(path.read_text() for path in sources("src/oakum", ".py"))
    used = set(re.findall(r'"(OAKUM_[A-Z_]+)"', code))
    used |= {f"OAKUM_{name.upper()}" for name in memory_settings()}
    listed = first_column(section("docs/settings.md", "Environment variables"))
    assert {name for name in listed if name.startswith("OAKUM_")} == used


def test_the_command_line_page_has_exactly_the_commands_and_their_flags(capsys):
    import typer

    from oakum.cli.app import app
    from oakum.cli.run import run

    commands = typer.main.get_command(app).commands
    assert sorted(re.findall(r"^## `oakum (\w+)`", text("docs/cli.md"), re.M)) == sorted(commands)
    flags = {
        name: {flag for each in command.params for flag in each.opts + each.secondary_opts if "--" in flag}
        for name, command in commands.items()
    }
    with pytest.raises(SystemExit):
        run(["--help"])
    flags["run"] = set(re.findall(r"--\w[\w-]*", capsys.readouterr().out)) - {"--help"}
    documented = {
        name: set(re.findall(r"--\w[\w-]*", section("docs/cli.md", f"`oakum {name}`"))) for name in flags
    }
    documented["serve"] |= {f"--{name.replace('_', '-')}" for name in {*OPTIONS} - {"cost", "result_device"}}
    assert documented == flags


def test_the_testing_page_has_exactly_the_simulated_drivers():
    assert set(re.findall(r"^\| `--driver ([\w-]+)`", text("docs/testing.md"), re.M)) == set(DRIVERS)


def test_the_events_page_has_exactly_the_kinds():
    kinds = set(re.findall(r'post_(?:notice|event)\("(\w+)"', native_code())) - {
        "trim"
    }  # An order to Python.
    for node in python_nodes():
        if isinstance(node, ast.Call) and re.search(r"(?:[eE]mit|\bEvent)$", ast.unparse(node.func)):
            kinds |= {first.value for first in node.args[:1] if isinstance(first, ast.Constant)}
    assert set(first_column(text("docs/events.md"))) == kinds


def test_oakums_quoted_messages_are_in_the_source():
    messages = [re.sub(r'"\s*"', "", native_code())]
    for node in python_nodes():
        if isinstance(node, ast.JoinedStr):
            messages.append(
                "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
            )
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            messages.append(node.value)
    everything = "\n".join(messages)
    listed = first_column(section("docs/troubleshooting.md", "Oakum's messages"))
    assert listed
    assert [message for message in listed if message not in everything] == []


@pytest.mark.parametrize(
    ("heading", "fault"),
    [("CUDA out of memory", "out_of_memory"), ("CUDA error: device-side assert triggered", "context_lost")],
)
def test_frameworks_quoted_messages_are_those_that_classify_is_tested_on(heading, fault):
    with open(ROOT / "tests/data/errors.csv", newline="") as file:
        known = "\n".join(row["message"] for row in csv.DictReader(file) if row["fault"] == fault)
    table = text("docs/troubleshooting.md").split(f"### {heading}\n\n")[1].partition("\n\n")[0]
    listed = [message for row in rows(table) for message in quoted(row[1])]
    assert listed
    assert [each for each in listed if not re.search(re.escape(each).replace("…", ".+"), known)] == []


def test_the_readme_lists_every_page_once_and_its_links_lead_somewhere():
    listed = [
        link for row in rows(section("README.md", "Manual")) for link in re.findall(r"\((.+?)\)", row[0])
    ]
    assert sorted(listed) == manual.PAGES[1:]
    for link in re.findall(r"\]\(([\w./-]+)[#)]", text("README.md")):
        assert (ROOT / link).exists(), link
