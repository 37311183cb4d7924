use serde_json::json;

use super::reminders::{new_urgent_mail, on_stop};
use super::{HookCall, needs_daemon_rescan};
use crate::agents::{Activity, Presence};
use crate::programs::{EventKind, Program};
use crate::project::{ReceiveMode, Role, RoleKind, Settings};
use crate::service::{ReaderStatus, Urgent};

fn call(kind: EventKind, mut input: serde_json::Value) -> HookCall<'static> {
    input["cwd"] = json!("/");
    let env = |name: &str| Some(if name == "TMUX" { "/tmp/a,b,12,0" } else { "%3" }.into());
    HookCall {
        program: Program::named("claude").unwrap(),
        event: "",
        kind,
        input: serde_json::from_value(input).unwrap(),
        env,
    }
}

fn cancellations(paths: &[&str]) -> Urgent {
    let cancelled: Vec<_> = paths.iter().map(|path| json!({"path": path, "subject": "", "reason": ""})).collect();
    serde_json::from_value(json!({"cancelled": cancelled, "messages": []})).unwrap()
}

fn try_to_stop(presence: &mut Presence, work: &[&str], waiting: Option<&str>) -> Option<String> {
    let role = Role {
        name: "QA".parse().unwrap(),
        kind: RoleKind::Agent,
        worktree: "/qa".into(),
        tmux_session: String::new(),
        mode: ReceiveMode::Task,
    };
    let pending = json!({"work": work, "waiting": waiting, "unsent": []});
    let status = json!({"pending": pending, "urgent": Urgent::default(), "cancelled": []});
    on_stop(&Settings::default(), &role, presence, &serde_json::from_value::<ReaderStatus>(status).unwrap())
}

#[test]
fn each_event_sets_the_activity() {
    for (kind, input, has_replied, expected) in [
        (EventKind::Stop, json!({}), false, Activity::Idle),
        (EventKind::Stop, json!({}), true, Activity::Working),
        (EventKind::Dialog, json!({}), false, Activity::Asking),
        (EventKind::Dialog, json!({"notification_type": "ToolPermission"}), false, Activity::Asking),
        (EventKind::Dialog, json!({"notificationType": "agent_idle"}), false, Activity::Working),
        (EventKind::SessionEnd, json!({"reason": "clear"}), false, Activity::Working),
        (EventKind::SessionEnd, json!({"reason": "logout"}), false, Activity::Gone),
    ] {
        let before = Presence { activity: Activity::Working, ..Presence::default() };
        let mut after = before.clone();
        call(kind, input.clone()).record_activity(&mut after, has_replied);
        assert_eq!(after.activity, expected, "{kind:?} {input}");
        assert_eq!(needs_daemon_rescan(&before, &after), matches!(expected, Activity::Asking | Activity::Gone));
    }
}

#[test]
fn a_subagent_changes_the_activity_only_with_its_own_dialog() {
    let mut presence = Presence::default();
    let events = [
        (EventKind::AfterTool, "a"),
        (EventKind::Dialog, "a"),
        (EventKind::AfterTool, "b"),
        (EventKind::AfterTool, "a"),
    ];
    let activities = events.map(|(kind, id)| {
        call(kind, json!({"agent_id": id})).record_activity(&mut presence, false);
        presence.activity
    });
    assert_eq!(activities, [Activity::Idle, Activity::Asking, Activity::Asking, Activity::Working]);
}

#[test]
fn the_pane_is_recorded_and_a_session_id_that_looks_like_a_flag_is_not() {
    let mut presence = Presence::default();
    call(EventKind::Prompt, json!({"session_id": "--help"})).record_session(&mut presence, false);
    assert_eq!(presence.session, None);
    assert_eq!(presence.pane.map(|pane| (pane.id, pane.socket)), Some(("%3".to_owned(), Some("/tmp/a,b".into()))));
}

#[test]
fn a_stop_is_blocked_three_times_for_the_same_work() {
    let mut presence = Presence::default();
    let blocked = [(); 5].map(|()| try_to_stop(&mut presence, &["first"], None).is_some());
    assert_eq!(blocked, [true, true, true, false, false]);
    assert!(presence.ignored_work_hash().is_some());
    assert!(try_to_stop(&mut presence, &["second"], None).unwrap().contains("/qa/.swarmforge/handoffs/second"));
    assert_eq!(try_to_stop(&mut presence, &[], None), None);
    assert_eq!(presence.stops, None);
}

#[test]
fn waiting_mail_blocks_a_stop_except_under_run() {
    assert!(try_to_stop(&mut Presence::default(), &[], Some("mail")).is_some());
    assert_eq!(try_to_stop(&mut Presence { is_under_run: true, ..Presence::default() }, &[], Some("mail")), None);
}

#[test]
fn urgent_mail_is_given_once_in_each_session() {
    let mut presence = Presence::default();
    assert!(new_urgent_mail(&mut presence, &cancellations(&["/first"])).unwrap().contains("/first"));
    assert_eq!(new_urgent_mail(&mut presence, &cancellations(&["/first"])), None);
    let both = cancellations(&["/first", "/second"]);
    let text = new_urgent_mail(&mut presence, &both).unwrap();
    assert!(text.contains("/second") && !text.contains("/first"));
    call(EventKind::Prompt, json!({"session_id": "new"})).record_session(&mut presence, false);
    assert!(new_urgent_mail(&mut presence, &both).unwrap().contains("/first"));
}
