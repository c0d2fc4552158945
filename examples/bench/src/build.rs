//! Builds pinloop's programs against a checkout of the library.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

/// Builds against the checkout that contains this package, and returns the binary's path.
pub fn build_subject(profile: &str) -> Result<PathBuf> {
    build_binary(&get_package_directory(), "subject", "", profile)
}

/// Builds the same sources against `checkout`, and returns the binary's path.
pub fn build_baseline(checkout: &Path, profile: &str) -> Result<PathBuf> {
    let package = get_package_directory();
    let checkout = checkout.canonicalize()?;
    let manifest = fs::read_to_string(package.join("Cargo.toml"))?
        .replace(r#"name = "subject""#, r#"name = "baseline""#)
        .replace(r#"path = "../.."#, &format!(r#"path = "{}"#, checkout.display()))
        .replace(r#"path = "src"#, &format!(r#"path = "{}/src"#, package.display()));
    let directory = package.join("target/baseline-package");
    fs::create_dir_all(&directory)?;
    fs::write(directory.join("Cargo.toml"), manifest)?;
    fs::copy(package.join("Cargo.lock"), directory.join("Cargo.lock"))?;
    build_binary(&directory, "baseline", "baseline", profile)
}

fn build_binary(package: &Path, name: &str, features: &str, profile: &str) -> Result<PathBuf> {
    let target_directory = get_package_directory().join("target");
    let status = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()))
        .current_dir(package)
        .args(["build", "--bin", name, "--features", features, "--profile", profile])
        .arg("--target-dir")
        .arg(&target_directory)
        .status()
        .context("cannot run cargo")?;
    ensure!(status.success(), "cannot build `{name}`");
    Ok(target_directory.join(profile).join(name))
}

/// Prefers the variable from `cargo run`: the constant is stale in a copied target directory.
fn get_package_directory() -> PathBuf {
    env::var_os("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into()).into()
}
