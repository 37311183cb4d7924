//! The build script. It sets `BUILD_ID`, by which `mount` tells a daemon of another build from one of its own.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::{env, fs, io};

/// Everything that is compiled into the program. A package that is used as a library may have no lock file.
const INPUTS: [&str; 4] = ["src", "mount-scripts/swarmforge", "Cargo.toml", "Cargo.lock"];

fn main() -> io::Result<()> {
    let mut hasher = DefaultHasher::new();
    for input in INPUTS.map(Path::new).into_iter().filter(|input| input.exists()) {
        println!("cargo::rerun-if-changed={}", input.display());
        hash_files(input, &mut hasher)?;
    }
    ["CARGO_CFG_FEATURE", "PROFILE", "TARGET"].map(|name| env::var(name).ok()).hash(&mut hasher);
    println!("cargo::rustc-env=BUILD_ID={:016x}", hasher.finish());
    Ok(())
}

fn hash_files(path: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    if path.is_file() {
        (path, fs::read(path)?).hash(hasher);
    } else if path.is_dir() {
        let mut entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        entries.sort();
        entries.iter().try_for_each(|entry| hash_files(entry, hasher))?;
    }
    Ok(())
}
