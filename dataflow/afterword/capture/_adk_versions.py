"""Derives the instruction, model and tool versions of a tree of ADK agents."""

import inspect
from collections.abc import Iterator
from typing import Any

from google.adk.agents import LlmAgent
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.base_toolset import BaseToolset

from afterword.capture._versions import hash_text, hash_tools
from afterword.model.activation import Versions


def compute_agent_versions(root_agent: object) -> Versions:
    """Return the versions of every LLM agent that is reachable from `root_agent`, combined.

    They come from the agents' definitions, because a model request varies with session state and routing.
    """
    agents = [node for node in _walk_agent_tree(root_agent, set()) if isinstance(node, LlmAgent)]
    instructions = (
        _get_instruction_text(instruction)
        for agent in agents
        for instruction in (agent.global_instruction, agent.static_instruction, agent.instruction)
        if instruction
    )
    model_names = (agent.model if isinstance(agent.model, str) else agent.model.model for agent in agents)
    return Versions(
        instruction=hash_text("\n".join(instructions)),
        model=",".join(dict.fromkeys(filter(None, model_names))),
        tools=hash_tools(_get_tool_definition(tool) for agent in agents for tool in agent.tools),
    )


def _walk_agent_tree(node: object, visited_ids: set[int]) -> Iterator[object]:
    """Yield `node`, then its sub-agents, tool agents and workflow nodes, depth first and once each."""
    if node is None or id(node) in visited_ids:
        return
    visited_ids.add(id(node))
    yield node
    tool_agents = (getattr(tool, "agent", None) for tool in getattr(node, "tools", ()))
    workflow_nodes = getattr(getattr(node, "graph", None), "nodes", ())
    for child in (*getattr(node, "sub_agents", ()), *tool_agents, *workflow_nodes):
        yield from _walk_agent_tree(child, visited_ids)


def _get_instruction_text(instruction: Any) -> str:
    """Return the text of `instruction` or, if it is a function, its source code or else its name."""
    if not callable(instruction):
        return str(instruction)
    try:
        return inspect.getsource(instruction)
    except (OSError, TypeError):
        return getattr(instruction, "__qualname__", type(instruction).__qualname__)


def _get_tool_definition(tool: object) -> object:
    """Return the parts of `tool` that are hashed into the tools version."""
    if isinstance(tool, BaseToolset):  # Listing its tools could require a request to a server.
        return [type(tool).__name__, tool.tool_filter]
    if isinstance(tool, BaseTool):
        return [tool.name, tool.description, tool._get_declaration()]
    return tool
