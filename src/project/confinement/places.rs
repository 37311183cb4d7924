//! The usual places of credentials, package caches and devices, and where they are for this user.

use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::programs::Program;
use crate::sys::files;

/// Stores of credentials, relative to the home directory.
const CREDENTIALS: &str = ".ssh .gnupg .netrc .authinfo .git-credentials .config/git/credentials .config/gh .config/hub \
    .config/glab-cli .config/github-copilot .aws .azure .config/gcloud .config/doctl .oci .kube .docker/config.json \
    .config/containers/auth.json .vault-token .terraform.d/credentials.tfrc.json .config/rclone .config/sops .config/op \
    .password-store .local/share/keyrings .local/share/kwalletd .pki .pgpass .my.cnf .s3cfg .pypirc .gem/credentials \
    .cargo/credentials .cargo/credentials.toml .mozilla .thunderbird .config/google-chrome .config/chromium \
    .bash_history .zsh_history .config/pypoetry/auth.toml .local/share/uv/credentials .config/composer/auth.json \
    .hex/hex.config .ivy2/.credentials .kaggle .huggingface .cache/huggingface/token .cache/huggingface/stored_tokens \
    .cache/mozilla .cache/thunderbird .cache/google-chrome .cache/chromium";
/// These may only name a registry, which a build needs. They count as credentials if they hold a login.
const REGISTRY_SETTINGS: [(&str, &[&str]); 4] = [
    (".npmrc", &["_auth", "_password"]),
    (".yarnrc.yml", &["npmAuthToken", "npmAuthIdent"]),
    (".m2/settings.xml", &["<password>"]),
    (".gradle/gradle.properties", &["password", "Password", "token", "Token"]),
];
/// Package caches. Each is made if its parent is there, since an agent could not make it.
/// A tool's whole directory is never listed: it has settings and programs that the person runs unconfined.
const CACHE_DIRS: &str = ".cache .npm .cargo/registry .cargo/git go/pkg .local/share/pnpm/store .yarn/berry \
    .bun/install/cache .m2/repository .gradle/caches .gradle/wrapper .gradle/daemon .gradle/native .gradle/.tmp \
    .nuget/packages .ivy2/cache .hex/packages";
/// The directories that common tools make in `~/.cache`.
const TOOL_CACHE_DIRS: &str = ".cache/pip .cache/uv .cache/pypoetry .cache/go-build .cache/node .cache/node-gyp \
    .cache/yarn .cache/pnpm .cache/deno .cache/copilot .cache/Microsoft .cache/huggingface/hub .cache/huggingface/xet";
const CACHE_FILES: &str = ".cargo/.package-cache .cargo/.package-cache-mutate .cargo/.global-cache";
/// The variables that move a directory away from its place in the home directory.
const VARIABLES: [(&str, &str); 11] = [
    (".cache/huggingface/token", "HF_TOKEN_PATH"),
    (".cache/huggingface", "HF_HOME"),
    (".cache", "XDG_CACHE_HOME"),
    (".config", "XDG_CONFIG_HOME"),
    (".local/share", "XDG_DATA_HOME"),
    (".gnupg", "GNUPGHOME"),
    (".cargo", "CARGO_HOME"),
    (".npm", "npm_config_cache"),
    (".npm", "NPM_CONFIG_CACHE"),
    ("go", "GOPATH"),
    (".gradle", "GRADLE_USER_HOME"),
];

pub const DEVICES: [&str; 9] = [
    "/dev/null",
    "/dev/zero",
    "/dev/full",
    "/dev/random",
    "/dev/urandom",
    "/dev/tty",
    "/dev/ptmx",
    "/dev/pts",
    "/dev/shm",
];
/// The directories of the sockets through which names of hosts and users are looked up.
pub const LOOKUP_SOCKETS: [&str; 5] =
    ["/run/nscd", "/run/systemd/resolve", "/run/systemd/userdb", "/run/avahi-daemon", "/var/lib/sss/pipes"];

/// Returns where `path` may be: first where a variable has moved it, and then in the home directory.
fn locate(path: &str) -> impl Iterator<Item = PathBuf> {
    let of_programs = Program::all().iter().filter_map(|it| Some((it.headless.state_dir, it.headless.state_variable?)));
    let moved = VARIABLES.into_iter().chain(of_programs).filter_map(move |(dir, variable)| {
        let rest = path.strip_prefix(dir).filter(|rest| rest.is_empty() || rest.starts_with('/'))?;
        let mut moved = env::var_os(variable).filter(|value| !value.is_empty())?;
        moved.push(rest);
        Some(moved.into())
    });
    moved.chain(env::home_dir().map(|home| home.join(path))).filter(|path: &PathBuf| path.is_absolute())
}

/// Returns the stores of credentials, with the logins of all the agent programs. They need not exist.
pub fn credentials() -> impl Iterator<Item = PathBuf> {
    let with_login = REGISTRY_SETTINGS.into_iter().flat_map(|(file, signs)| {
        locate(file)
            .filter(|file| files::read_to_string(file).is_ok_and(|text| signs.iter().any(|it| text.contains(it))))
    });
    let logins = Program::all().iter().map(|program| program.headless.state_dir);
    CREDENTIALS.split_whitespace().chain(logins).flat_map(locate).chain(with_login)
}

/// Returns the package caches and the directory in which `program` keeps its state, and makes those that are missing.
pub fn caches_and_state(program: Option<&Program>) -> Vec<PathBuf> {
    let dirs = CACHE_DIRS.split_whitespace().chain(program.map(|it| it.headless.state_dir));
    make_dirs(dirs).chain(CACHE_FILES.split_whitespace().filter_map(|file| locate(file).next())).collect()
}

/// Returns the directories of common tools in `~/.cache`, and makes those that are missing.
pub fn tool_caches() -> impl Iterator<Item = PathBuf> {
    make_dirs(TOOL_CACHE_DIRS.split_whitespace())
}

fn make_dirs(dirs: impl Iterator<Item = &'static str>) -> impl Iterator<Item = PathBuf> {
    dirs.filter_map(|dir| locate(dir).next()).inspect(|dir| _ = fs::create_dir(dir))
}

/// Returns the place of a path in the settings. A relative one is in the main checkout `root`.
pub fn expand(root: &Path, path: &Path) -> PathBuf {
    match path.strip_prefix("~").ok().zip(env::home_dir()) {
        Some((rest, home)) => home.join(rest),
        None => root.join(path),
    }
}
