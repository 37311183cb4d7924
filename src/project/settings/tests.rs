use super::parser::ParseResult;
use super::*;

fn parse(text: &str) -> ParseResult<Settings> {
    Parser { text, roles: Some(&["architect".parse().unwrap()]) }.parse(false)
}

impl Default for Settings {
    fn default() -> Self {
        parse("").unwrap()
    }
}

#[test]
fn every_setting_is_read() {
    let settings = parse(
        "\u{feff}protect_mail = false\r\nbatch_limit = 7\ndelivery = 'handoffd'\n\
         [wake]\nmessage = 'mail'\nkeys = ['Enter']\ncommand = ['true']\n\
         [types.Review]\nheaders = ['PR']\nbody = 'See {pr}.'\n[types.note]\nsenders = ['architect']\n",
    )
    .unwrap();
    assert_eq!((settings.protect_mail, settings.batch_limit, settings.delivery), (false, 7, Deliverer::Handoffd));
    let wake = WakeSettings {
        message: Some("mail".into()),
        keys: Some(vec!["Enter".into()]),
        hold_if: Vec::new(),
        command: Some(vec!["true".into()]),
    };
    assert_eq!(settings.wake, wake);
    assert_eq!(settings.kinds.find("review").unwrap().headers, ["pr"]);
    assert!(!settings.kinds.find("note").unwrap().may_be_sent_by(&"coder".parse().unwrap()));
}

#[test]
fn a_bad_setting_is_named_with_its_line_and_cure() {
    for (text, line, cure) in [
        ("\nprotect_male = true", 2, "protect_mail"),
        ("batch_limit = 0", 1, "1 or more"),
        ("default_priority = 100", 1, "0 to 99"),
        ("[tasks]\nnotify = 'always'", 2, "`ended`"),
        ("[tasks]\nstale_after = '30'", 2, "30m"),
        ("[tasks]\nstale_after = '0s'", 2, "30m"),
        ("[tasks]\nmax_hops = -1", 2, "1 or more"),
        ("[alert]\ncommand = ['']", 2, "program"),
        ("[run]\nagent = 'clod'", 2, "claude, codex"),
        ("[run]\nagent = 'claude'\ncommand = ['sh']", 3, "not both"),
        ("[run]\nmodel = '--help'", 2, "name of a model"),
        ("[run]\nwritable = ['$HOME/x']", 2, "`~/`"),
        ("[run]\nbudget_usd = '$5'", 2, "12.50"),
        ("[run]\nbudget_usd = nan", 2, "12.50"),
        ("[run]\nbudget_tokens = 0", 2, "above 0"),
        ("[roles.nobody]\nmodel = 'a'", 1, "architect"),
        ("[roles.architect]\nmodle = 'a'", 2, "model"),
        ("delivery = 'pigeon'", 1, "handoffd"),
        ("[wake]\ncommand = []", 2, "program"),
        ("[wake]\nmessage = \"a\\nb\"", 2, "one line"),
        ("[wake]\nkeys = ['C-m C-j']", 2, "one tmux key"),
        ("[types.'a b']", 1, "no type name"),
        ("[types.a]\nheaders = ['to']", 2, "taken"),
        ("[types.a]\nheaders = ['sent_at']", 2, "taken"),
        ("[types.a]\nheaders = ['pr']\nbody = '{rp}'", 3, "{pr}"),
        ("[types.note]\nheaders = ['pr']", 2, "fixed"),
        ("[types.note]\nsenders = ['nobody']", 2, "architect"),
        ("[relay]\nurl = 'http://h'\nswarm = 's'\nroles = ['a']", 2, "nats://"),
        ("[relay]\nurl = 'nats://u:p@h'\nswarm = 's'\nroles = ['a']", 2, "NATS_TOKEN"),
        ("[relay]\nurl = 'nats://h'\nswarm = 'a.>'\nroles = ['a']", 3, "letters"),
        ("[relay]\nurl = 'nats://h'\nswarm = 's'\nroles = []", 4, "every machine"),
        ("[relay]\nurl = 'nats://h'\nswarm = 's'\nroles = ['all']", 4, "leave it out"),
        ("[relay]\nurl = 'nats://h'\nswarm = 's'\nroles = ['Architect']", 4, "letter case"),
        ("[relay]\nurl = 'nats://h'\nswarm = 's'\nroles = ['a']\ngit_remote = '--exec=x'", 5, "origin"),
        ("[pools]\np = ['architect', 'a']\n[relay]\nurl = 'nats://h'\nswarm = 's'\nroles = ['a']", 2, "on one"),
    ] {
        let bad = parse(text).unwrap_err();
        assert!(bad.line == line && bad.problem.contains(cure), "{text}: {bad:?}");
    }
}

#[test]
fn a_role_overrides_its_pool_which_overrides_run() {
    let base =
        "pools.crew = ['architect']\n[run]\nagent = 'claude'\nmodel = 'large'\nsetup = ['make']\nbudget_usd = 5\n";
    let of = |more: &str, command: &[String]| {
        parse(&format!("{base}{more}")).unwrap().run_for(&"architect".parse().unwrap(), command)
    };
    let plain = of("", &[]);
    assert!(plain.is_confined && plain.must_finish && plain.budgets[0].setting() == "run.budget_usd");
    assert_eq!(of("[roles.crew]\nagent = 'Claude'", &[]), plain);

    let mixed = of("[roles.crew]\nagent = 'codex'\nargs = ['-x']\nbudget_usd = 1\n[roles.architect]\nsetup = []", &[]);
    assert_eq!((mixed.program().unwrap().name, &mixed.model, &mixed.setup), ("codex", &None, &None));
    assert_eq!((mixed.args, mixed.budgets[0].setting()), (vec!["-x".to_owned()], "roles.crew.budget_usd".to_owned()));
    assert_eq!(of("[roles.crew]\nmodel = 'a'\n[roles.architect]\nmodel = 'b'", &[]).model.unwrap(), "b");

    let command = of("", &["sh".to_owned()]);
    assert!(!command.is_confined && !command.must_finish && command.model.is_none());
    assert!(of("confine = true", &["sh".to_owned()]).is_confined);
}
