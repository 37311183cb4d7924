"""How to point each agent program at the scripted model, and how a person would get it started."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

from model import Move, Refusal


@dataclass
class Program:
    name: str
    # In these, URL stands for the model's address.
    variables: dict[str, str]
    home_files: dict[str, str]
    # It may run handoff-fs without asking, and has to ask for `needs_permission`.
    interactive: str
    needs_permission: Move
    dialog: str
    # The answer of a model whose usage limit resets at a time in Unix seconds.
    usage_limit: Callable[[int], Refusal]
    # For what it asks as it starts: words on the screen, and the keys that say yes.
    first_questions: dict[str, list[str]] = field(default_factory=dict)
    # What makes it use a subscription, which is what has a usage limit.
    subscription: str = ""


CODEX_SETTINGS = """\
model = "scripted"
model_provider = "scripted"
[model_providers.scripted]
name = "scripted"
base_url = "URL/v1"
env_key = "DUMMY_KEY"
"""

GEMINI_POLICY = """\
[[rule]]
toolName = "run_shell_command"
commandPrefix = "handoff-fs"
decision = "allow"
priority = 100
"""


def anthropic_limit(reset: int) -> Refusal:
    unified = {"status": "rejected", "reset": str(reset), "representative-claim": "five_hour"}
    headers = {f"anthropic-ratelimit-unified-{name}": value for name, value in unified.items()}
    body = {"type": "error", "error": {"type": "rate_limit_error", "message": "limit"}}
    return Refusal(429, body, headers | {"retry-after": "3600"})


def openai_limit(reset: int) -> Refusal:
    return Refusal(429, {"error": {"type": "usage_limit_reached", "plan_type": "plus", "resets_at": reset}})


def gemini_limit(_: int) -> Refusal:
    quota = {"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [{"quotaId": "RequestsPerDay"}]}
    return Refusal(429, {"error": {"code": 429, "message": "limit", "status": "RESOURCE_EXHAUSTED", "details": [quota]}})


def copilot_limit(_: int) -> Refusal:
    return Refusal(429, {"error": {"message": "limit"}}, {"retry-after": "3600"})


PROGRAMS = [
    Program(
        name="claude",
        variables={
            "ANTHROPIC_BASE_URL": "URL",
            "ANTHROPIC_AUTH_TOKEN": "dummy",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        },
        home_files={".claude.json": json.dumps({"hasCompletedOnboarding": True})},
        interactive="claude --permission-mode default --allowedTools 'Bash(handoff-fs *)'",
        needs_permission=Move("python3 -c 'open(\"approved\", \"w\")'"),
        dialog="Do you want to proceed?",
        usage_limit=anthropic_limit,
        subscription="env -u ANTHROPIC_AUTH_TOKEN CLAUDE_CODE_OAUTH_TOKEN=dummy",
        first_questions={"I trust this repository": ["Down", "Enter"]},
    ),
    Program(
        name="codex",
        variables={"DUMMY_KEY": "dummy"},
        home_files={".codex/config.toml": CODEX_SETTINGS},
        interactive="codex --no-daemon -s workspace-write -a on-request",
        needs_permission=Move("touch approved", {"sandbox_permissions": "require_escalated", "justification": "A test"}),
        dialog="Would you like to run the following command?",
        usage_limit=openai_limit,
        first_questions={"Trust this folder?": ["Enter"], "Hooks need review": ["Down", "Enter"]},
    ),
    Program(
        name="gemini",
        variables={"GOOGLE_GEMINI_BASE_URL": "URL", "GEMINI_API_KEY": "dummy", "GEMINI_MODEL": "gemini-2.5-pro"},
        home_files={
            ".gemini/settings.json": json.dumps({"security": {"auth": {"selectedType": "gemini-api-key"}}}),
            ".gemini/policies/mail.toml": GEMINI_POLICY,
        },
        interactive="gemini",
        needs_permission=Move("touch approved"),
        dialog="Allow execution of",
        usage_limit=gemini_limit,
        first_questions={"Do you trust the files in this folder?": ["Enter"]},
    ),
    Program(
        name="copilot",
        variables={"COPILOT_PROVIDER_BASE_URL": "URL/v1", "COPILOT_MODEL": "scripted", "COPILOT_OFFLINE": "true"},
        home_files={},
        interactive="copilot --allow-tool 'shell(handoff-fs:*)'",
        needs_permission=Move("python3 -c 'open(\"approved\", \"w\")'"),
        dialog="Do you want to run this command?",
        usage_limit=copilot_limit,
        first_questions={"Do you trust the files in this folder?": ["Enter"]},
    ),
]
