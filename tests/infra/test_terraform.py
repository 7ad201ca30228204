"""Checks the Terraform module with OpenTofu and a mock provider."""

import os
import re
import shutil


def test_module_passes_fmt_validate_and_test(run_tool, tools_directory, infra_directory, tmp_path):
    module = shutil.copytree(
        infra_directory, tmp_path / "module", ignore=shutil.ignore_patterns(".terraform*")
    )
    run_tool("tofu", "get", cwd=module)
    # The provider is installed under Terraform's registry name, but OpenTofu resolves it under another.
    [provider_directory] = (tools_directory / "plugins").iterdir()
    registry = re.search(r"provider\[(.+?)/", run_tool("tofu", "providers", cwd=module).stdout)[1]
    shutil.copytree(provider_directory, tmp_path / "mirror" / registry, copy_function=os.symlink)

    run_tool("tofu", "fmt", "-check", "-recursive", cwd=module)
    run_tool("tofu", "init", "-backend=false", f"-plugin-dir={tmp_path / 'mirror'}", cwd=module)
    run_tool("tofu", "validate", "-no-color", cwd=module)
    assert "9 passed" in run_tool("tofu", "test", "-no-color", cwd=module).stdout
