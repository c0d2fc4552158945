//! What the manual points to exists.

use std::fs;
use std::path::{Path, PathBuf};

fn files(folder: &str, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let found = paths.flat_map(|path| match path.is_dir() {
        true if path.ends_with("target") => Vec::new(),
        true => files(path.to_str().unwrap(), extension),
        false => vec![path],
    });
    found.filter(|path| path.extension().is_some_and(|it| it == extension)).collect()
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap()
}

fn anchor(heading: &str) -> String {
    let words = heading.trim_start_matches('#').trim().to_lowercase();
    words.replace(|it: char| !it.is_alphanumeric() && !" -_".contains(it), "").replace(' ', "-")
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    for page in files("docs", "md").into_iter().chain(["README.md".into(), "CHANGELOG.md".into()]) {
        let text = read(&page);
        let links = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.starts_with("https:")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let is_it = |line: &str| line.starts_with('#') && anchor(line) == heading;
            let found = target.exists() && (heading.is_empty() || read(target).lines().any(is_it));
            assert!(found, "{} links to {link}", page.display());
        }
    }
}

#[test]
fn every_page_is_in_the_readme_and_in_rustdoc() {
    let (readme, modules) = (read("README.md"), read("src/manual/mod.rs"));
    for page in files("docs", "md") {
        let name = page.file_stem().unwrap().display();
        assert!(readme.contains(&format!("(docs/{name}.md)")), "{name}");
        assert!(modules.contains(&format!("\"{name}\"")), "{name}");
    }
}

#[test]
fn every_test_that_the_guarantees_name_exists() {
    let sources: String =
        ["src", "tests"].iter().flat_map(|it| files(it, "rs")).map(read).collect();
    let page = read("docs/guarantees.md");
    let paragraphs = page.split("\n\n").filter(|text| text.starts_with("**Held by**"));
    let names: Vec<_> = paragraphs.flat_map(|text| text.split('`').skip(1).step_by(2)).collect();
    assert!(names.len() >= 10);
    for name in names {
        assert!(sources.contains(&format!("fn {name}(")), "{name}");
    }
}
