//! Runs Debian's PostgreSQL in a temporary directory, with a Unix socket there.

use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

pub fn create_database(directory: &Path) {
    let mut command = build_command("initdb", directory);
    assert!(command.args(["-U", "postgres", "-A", "trust", "-N"]).status().unwrap().success());
}

pub fn start_server(directory: &Path) -> Child {
    let mut command = build_command("postgres", directory);
    command.args(["-F", "-p", "5432", "-c", "listen_addresses=", "-k"]).arg(directory);
    command.spawn().unwrap()
}

/// PostgreSQL's programs refuse to run as root.
fn build_command(program: &str, directory: &Path) -> Command {
    const NOBODY: u32 = 65534;
    let version = std::fs::read_dir("/usr/lib/postgresql").unwrap().next().unwrap().unwrap();
    let mut command = Command::new(version.path().join("bin").join(program));
    if [0, NOBODY].contains(&directory.metadata().unwrap().uid()) {
        chown(directory, Some(NOBODY), Some(NOBODY)).unwrap();
        command.uid(NOBODY).gid(NOBODY);
    }
    command.current_dir(directory).args(["-D", "data"]).stdout(Stdio::null());
    command
}
