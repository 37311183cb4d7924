use jiff::ZonedDateTime;
use jiff::tz::{TimeZone, offset};
use serde_json::{Value, json};

use super::LimitKind::{Login, Outage, Usage};
use super::{LimitKind, Program, ReportEvent};

/// 23:00 on 30 December 2026, five hours west of Greenwich.
fn now() -> ZonedDateTime {
    ZonedDateTime::new("2026-12-31T04:00:00Z".parse().unwrap(), TimeZone::fixed(offset(-5)))
}

fn read(program: &str, report: &Value) -> Vec<ReportEvent> {
    (Program::named(program).unwrap().headless.read_report)(report, now)
}

fn limit(program: &str, report: &Value) -> Option<LimitKind> {
    read(program, report)
        .into_iter()
        .find_map(|event| if let ReportEvent::Failed(_, kind) = event { kind } else { None })
}

fn codex_failure(message: &str) -> Value {
    json!({"type": "turn.failed", "error": {"message": message}})
}

#[test]
fn each_programs_errors_are_told_apart() {
    let claude = |status: Value, api_error: Value, words: &str| json!({"type": "result", "is_error": true, "api_error_status": status, "api_error": api_error, "result": words});
    let gemini = |words: &str| json!({"type": "result", "status": "error", "error": {"message": words}});
    let copilot = |kind: &str, status: Value, words: &str| json!({"type": "session.error", "data": {"errorType": kind, "statusCode": status, "message": words}});
    let none = || Value::Null;
    for (program, report, expected) in [
        ("claude", claude(429.into(), none(), "You've hit your 5-hour limit"), Some(Usage)),
        ("claude", claude(400.into(), none(), "Credit balance is too low"), Some(Usage)),
        ("claude", claude(401.into(), none(), "Failed to authenticate."), Some(Login)),
        ("claude", claude(none(), "no_credential".into(), "Not logged in · Please run /login"), Some(Login)),
        ("claude", claude(529.into(), none(), "API Error"), Some(Outage)),
        ("claude", claude(none(), "connection_failed".into(), "API Error: Connection refused"), Some(Outage)),
        ("claude", claude(400.into(), none(), "Prompt is too long: connect the quota"), None),
        ("claude", claude(none(), none(), "the page says: usage limit"), None),
        ("claude", json!({"type": "system", "subtype": "api_retry", "error_status": null}), Some(Outage)),
        ("claude", json!({"type": "rate_limit_event", "rate_limit_info": {"status": "rejected"}}), Some(Usage)),
        ("claude", json!({"type": "rate_limit_event", "rate_limit_info": {"status": "allowed_warning"}}), None),
        ("codex", codex_failure("You’ve hit your usage limit."), Some(Usage)),
        ("codex", codex_failure("exceeded retry limit, last status: 429"), Some(Usage)),
        ("codex", codex_failure("unexpected status 401 Unauthorized"), Some(Login)),
        ("codex", codex_failure("We’re currently experiencing high demand"), Some(Outage)),
        ("codex", json!({"type": "error", "message": "Reconnecting... waiting for network"}), Some(Outage)),
        ("codex", codex_failure(r#"{"error": {"message": "bad input: status 500, network"}}"#), None),
        ("codex", json!({"type": "item.completed", "item": {"type": "error", "message": "usage limit"}}), None),
        ("codex", codex_failure("stream disconnected: Incomplete response returned, reason: content_filter"), None),
        ("gemini", gemini("[API Error: You have exhausted your daily quota on this model.]"), Some(Usage)),
        ("gemini", gemini("[API Error: exception TypeError: fetch failed sending request]"), Some(Outage)),
        ("gemini", gemini("[API Error: the request is malformed]"), None),
        ("copilot", copilot("rate_limit", 429.into(), "429"), Some(Usage)),
        ("copilot", copilot("authentication", none(), ""), Some(Login)),
        ("copilot", copilot("query", 500.into(), ""), Some(Outage)),
        ("copilot", copilot("query", none(), "Could not connect to local model provider"), Some(Outage)),
        ("copilot", copilot("query", 400.into(), "400"), None),
    ] {
        assert_eq!(limit(program, &report), expected, "{program}: {report}");
    }
}

#[test]
fn the_reset_that_codex_names_is_in_local_time() {
    for (written, expected) in [
        ("11:30 PM", Some("2026-12-31T04:31:00Z")),
        ("10:59 PM", Some("2026-12-31T04:00:00Z")),
        ("1:05 AM", Some("2026-12-31T06:06:00Z")),
        ("Jan 1st, 2027 12:07 PM", Some("2027-01-01T17:08:00Z")),
        ("Aug 22nd, 2027 9:00 AM", Some("2027-08-22T14:01:00Z")),
        ("Dec 31st, 9999 11:59 PM", None),
        ("dusk", None),
    ] {
        let events = read("codex", &codex_failure(&format!("You’ve hit your usage limit, or try again at {written}.")));
        let reset = events.iter().find_map(|it| if let ReportEvent::ResetsAt(time) = it { Some(*time) } else { None });
        assert_eq!(reset, expected.map(|time| time.parse().unwrap()), "{written}");
    }
}

#[test]
fn usage_counts_the_cache_and_survives_absurd_numbers() {
    let of_model =
        json!({"inputTokens": 1, "cacheReadInputTokens": 20, "cacheCreationInputTokens": 300, "outputTokens": 4});
    let counts = json!({"input_tokens": 7, "cached_input_tokens": 5, "output_tokens": 2});
    let absurd = json!({"input_tokens": u64::MAX, "cache_read_input_tokens": 1, "output_tokens": -3});
    for (program, report, expected) in [
        (
            "claude",
            json!({"type": "result", "total_cost_usd": 1.5, "usage": counts, "modelUsage": {"a": of_model, "b": of_model}}),
            "642 tokens in, 8 out, $1.50",
        ),
        (
            "claude",
            json!({"type": "result", "total_cost_usd": -1, "usage": absurd}),
            "18446744073709551615 tokens in, 0 out, $0.00",
        ),
        ("codex", json!({"type": "turn.completed", "usage": counts}), "7 tokens in, 2 out"),
        ("gemini", json!({"type": "result", "status": "success", "stats": counts}), "7 tokens in, 2 out"),
        ("copilot", json!({"modelMetrics": {"a": {"usage": of_model}}}), "1 tokens in, 4 out"),
    ] {
        let Some(ReportEvent::Total(usage)) = read(program, &report).into_iter().next() else { panic!("{report}") };
        assert_eq!(usage.to_string(), expected);
    }
}

#[test]
fn a_tool_is_shown_by_its_command_or_its_main_argument() {
    let edit = json!({"type": "tool_use", "name": "Edit", "input": {"file_path": "map.rs", "new_string": "x"}});
    let change = json!({"type": "file_change", "changes": [{"kind": "update", "path": "map.rs"}]});
    for (program, report, expected) in [
        ("claude", json!({"type": "assistant", "message": {"content": [edit]}}), "Edit map.rs"),
        ("codex", json!({"type": "item.completed", "item": change}), "update map.rs"),
        ("gemini", json!({"type": "tool_use", "tool_name": "shell", "parameters": {"command": "ls"}}), "ls"),
        (
            "copilot",
            json!({"type": "tool.execution_start", "data": {"toolName": "view", "arguments": {"path": "a"}}}),
            "view a",
        ),
    ] {
        assert_eq!(read(program, &report).first(), Some(&ReportEvent::Ran(expected.to_owned())));
    }
}
