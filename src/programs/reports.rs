//! Reads the JSON reports of the agent programs. They are untrusted: what is unknown or malformed gives no event.
//!
//! A limit is recognised only in a program's own error events, and never in what its model or a tool has written.

use std::fmt;

use jiff::{SignedDuration, Timestamp, ZonedDateTime, civil};
use serde_json::Value;

use self::ReportEvent::{Failed, Ran, Request, ResetsAt, Said, SaidPiece, Succeeded, ToolOutput, Total};
use crate::handoff::{Dollars, Usage};

/// Returns the local time, in which Codex names a reset.
pub type LocalClock = fn() -> ZonedDateTime;

/// Why a program cannot work for now, through no fault of the task.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LimitKind {
    Usage,
    Outage,
    Login,
}

impl fmt::Display for LimitKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Usage => "has reached a usage limit",
            Self::Outage => "cannot reach its model",
            Self::Login => "needs you to log in",
        })
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum ReportEvent {
    Said(String),
    /// A part of what the model says. The next part continues it.
    SaidPiece(String),
    /// A shell command, or another tool's name with its main argument.
    Ran(String),
    ToolOutput(String),
    /// An error of the program itself, which it may yet recover from.
    Failed(String, Option<LimitKind>),
    ResetsAt(Timestamp),
    /// What the request with this id has used. It may be reported several times, and counts only without a `Total`.
    Request(String, Usage),
    Total(Usage),
    Succeeded,
}

pub(super) fn claude(report: &Value, _: LocalClock) -> Vec<ReportEvent> {
    let message = &report["message"];
    let inputs = ["input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"];
    match text(&report["type"]) {
        // Claude Code words its own errors as messages of the model, and marks them with `error`.
        "assistant" if report["error"].is_null() => {
            let blocks = items(&message["content"]).filter_map(|block| match text(&block["type"]) {
                "text" => Some(Said(text(&block["text"]).to_owned())),
                "tool_use" => Some(tool_call(&block["name"], &block["input"])),
                _ => None,
            });
            let used = usage(&message["usage"], &inputs, "output_tokens");
            blocks.chain([Request(text(&message["id"]).to_owned(), used)]).collect()
        }
        "user" => {
            let results = items(&message["content"]).filter(|block| block["type"] == "tool_result");
            let parts = |content| items(content).map(|part| text(&part["text"])).chain([text(content)]);
            results.map(|block| ToolOutput(parts(&block["content"]).collect::<Vec<_>>().join("\n"))).collect()
        }
        "system" if report["subtype"] == "api_retry" => {
            let status = report["error_status"].as_u64();
            let limit = if status.is_some() { limit_of(status, "") } else { Some(LimitKind::Outage) };
            vec![Failed(format!("a request has failed ({}), and is tried again", text(&report["error"])), limit)]
        }
        "rate_limit_event" if report["rate_limit_info"]["status"] == "rejected" => {
            let seconds = report["rate_limit_info"]["resetsAt"].as_f64();
            let reset = seconds.and_then(|seconds| Timestamp::from_second(seconds as i64).ok()).map(ResetsAt);
            reset
                .into_iter()
                .chain([Failed("a request was refused for a usage limit".to_owned(), Some(LimitKind::Usage))])
                .collect()
        }
        "result" => {
            // Only `modelUsage` includes subagents.
            let names = ["inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens"];
            let of_models: Usage = values(&report["modelUsage"]).map(|it| usage(it, &names, "outputTokens")).sum();
            let tokens =
                if of_models.is_zero() { usage(&report["usage"], &inputs, "output_tokens") } else { of_models };
            let total = Total(Usage { cost_usd: report["total_cost_usd"].as_f64().map(Dollars::from), ..tokens });
            if report["is_error"] != true {
                return vec![total, Succeeded];
            }
            let words = report["result"].as_str().unwrap_or(text(&report["subtype"]));
            let status = report["api_error_status"].as_u64();
            let is_api_error =
                status.is_some() || report["api_error"].is_string() || report["terminal_reason"] == "api_error";
            vec![total, Failed(words.to_owned(), if is_api_error { limit_of(status, words) } else { None })]
        }
        _ => Vec::new(),
    }
}

pub(super) fn codex(report: &Value, now: LocalClock) -> Vec<ReportEvent> {
    let item = &report["item"];
    match (text(&report["type"]), text(&item["type"])) {
        ("item.completed", "agent_message") => vec![Said(text(&item["text"]).to_owned())],
        ("item.started", "command_execution") => vec![Ran(text(&item["command"]).to_owned())],
        ("item.completed", "command_execution") => vec![ToolOutput(text(&item["aggregated_output"]).to_owned())],
        ("item.completed", "file_change") => items(&item["changes"]).map(|it| tool_call(&it["kind"], it)).collect(),
        ("item.started", "mcp_tool_call") => vec![tool_call(&item["tool"], &item["arguments"])],
        ("item.completed", "web_search") => vec![tool_call(&item["type"], item)],
        // With no network, Codex keeps reconnecting until it is stopped.
        ("error", _) if text(&report["message"]).starts_with("Reconnecting") => {
            let words = text(&report["message"]);
            vec![Failed(words.to_owned(), limit_of(status_in(words), words))]
        }
        ("turn.completed", _) => vec![Total(usage(&report["usage"], &["input_tokens"], "output_tokens")), Succeeded],
        ("turn.failed", _) => {
            let words = text(&report["error"]["message"]);
            // Codex passes on the body of a bad request, which may quote the task.
            let status = if words.starts_with('{') { Some(400) } else { status_in(words) };
            let failed = Failed(words.to_owned(), limit_of(status, words));
            reset_in(words, now).map(ResetsAt).into_iter().chain([failed]).collect()
        }
        _ => Vec::new(),
    }
}

pub(super) fn gemini(report: &Value, _: LocalClock) -> Vec<ReportEvent> {
    let error = &report["error"];
    match text(&report["type"]) {
        "message" if report["role"] == "assistant" => vec![SaidPiece(text(&report["content"]).to_owned())],
        "tool_use" => vec![tool_call(&report["tool_name"], &report["parameters"])],
        "tool_result" => vec![ToolOutput(error["message"].as_str().unwrap_or(text(&report["output"])).to_owned())],
        "result" => {
            let total = Total(usage(&report["stats"], &["input_tokens"], "output_tokens"));
            let words = text(&error["message"]);
            match text(&error["type"]) {
                _ if report["status"] == "success" => vec![total, Succeeded],
                // This is its reply to SIGTERM, which says nothing of what held it up.
                "FatalCancellationError" => vec![total],
                _ => vec![total, Failed(words.to_owned(), limit_of(None, words))],
            }
        }
        _ => Vec::new(),
    }
}

pub(super) fn copilot(report: &Value, _: LocalClock) -> Vec<ReportEvent> {
    let data = &report["data"];
    match text(&report["type"]) {
        "assistant.message" => vec![Said(text(&data["content"]).to_owned())],
        "tool.execution_start" => vec![tool_call(&data["toolName"], &data["arguments"])],
        "tool.execution_complete" => {
            vec![ToolOutput(data["error"]["message"].as_str().unwrap_or(text(&data["result"]["content"])).to_owned())]
        }
        "session.error" => {
            let words = text(&data["message"]);
            let limit = match text(&data["errorType"]) {
                "rate_limit" | "quota" => Some(LimitKind::Usage),
                "authentication" | "authorization" => Some(LimitKind::Login),
                _ => limit_of(data["statusCode"].as_u64(), words),
            };
            vec![Failed(words.to_owned(), limit)]
        }
        "result" if report["exitCode"] == 0 => vec![Succeeded],
        "" if report["modelMetrics"].is_object() => {
            let models = values(&report["modelMetrics"]);
            vec![Total(models.map(|model| usage(&model["usage"], &["inputTokens"], "outputTokens")).sum())]
        }
        _ => Vec::new(),
    }
}

/// Says which limit an error stands for, from its HTTP status or else its words.
fn limit_of(status: Option<u64>, words: &str) -> Option<LimitKind> {
    let words = words.to_lowercase();
    let has = |phrases: &str| phrases.split('|').any(|phrase| words.contains(phrase));
    match status {
        Some(402 | 429) => Some(LimitKind::Usage),
        Some(401 | 403) => Some(LimitKind::Login),
        Some(408 | 500..600) => Some(LimitKind::Outage),
        _ if has("credit balance|usage limit") => Some(LimitKind::Usage),
        Some(_) => None,
        // Codex words these as a lost connection, but they come again with the same task.
        None if has("incomplete response|context window") => None,
        None if has("rate limit|hit your|quota|too many requests|out of credits") => Some(LimitKind::Usage),
        None if has("logged in|log in|/login|sign in|authenticat|api key|refresh token") => Some(LimitKind::Login),
        None if has("connect|network|fetch failed|timed out|overloaded|high demand|at capacity") => {
            Some(LimitKind::Outage)
        }
        None => None,
    }
}

/// Finds the HTTP status in words such as `unexpected status 401` or `last status: 429`.
fn status_in(words: &str) -> Option<u64> {
    words.split_once("status")?.1.trim_start_matches([':', ' ']).get(..3)?.parse().ok()
}

/// Finds the time in `try again at 6:19 AM.` or `try again at Jan 1st, 2027 12:07 PM.`, which is local.
fn reset_in(words: &str, now: LocalClock) -> Option<Timestamp> {
    let written = words.split_once("ry again at ")?.1.split('.').next()?;
    let now = now();
    let without_ordinal =
        ["st,", "nd,", "rd,", "th,"].iter().fold(written.to_owned(), |text, end| text.replace(end, ","));
    let local = civil::DateTime::strptime("%b %d, %Y %I:%M %p", without_ordinal).ok().or_else(|| {
        let today = now.date().to_datetime(civil::Time::strptime("%I:%M %p", written).ok()?);
        let is_long_past = now.datetime().duration_since(today) > SignedDuration::from_hours(1);
        if is_long_past { today.tomorrow().ok() } else { Some(today) }
    })?;
    // The seconds are left out, so the reset may come up to a minute later.
    now.time_zone().to_timestamp(local).ok()?.checked_add(SignedDuration::from_mins(1)).ok()
}

fn tool_call(name: &Value, arguments: &Value) -> ReportEvent {
    const MAIN_ARGUMENTS: [&str; 7] = ["file_path", "path", "dir_path", "pattern", "query", "url", "description"];
    let argument = MAIN_ARGUMENTS.iter().find_map(|key| arguments[key].as_str()).unwrap_or_default();
    Ran(match arguments["command"].as_str() {
        Some(command) => command.to_owned(),
        None => format!("{} {argument}", text(name)),
    })
}

fn usage(counts: &Value, inputs: &[&str], output: &str) -> Usage {
    let count = |name: &str| counts[name].as_u64().unwrap_or(0);
    let input_tokens = inputs.iter().map(|name| count(name)).fold(0, u64::saturating_add);
    Usage { input_tokens, output_tokens: count(output), cost_usd: None }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn values(object: &Value) -> impl Iterator<Item = &Value> {
    object.as_object().into_iter().flat_map(|fields| fields.values())
}
