//! Keeps the table of modules in `docs/architecture.md` true, and the files free of circles.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// Without comments and without its tests.
fn code_of(file: &Path) -> String {
    let text = fs::read_to_string(file).unwrap();
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    code.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

fn files_in(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files_in(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.with_extension("rs")],
    }
}

/// The first name of each path that follows `prefix`: `a` and `b` for `prefix::{a::X, b}`.
fn names_after(prefix: &str, code: &str) -> BTreeSet<String> {
    let first_name =
        |path: &str| path.trim_start().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect();
    let mut names = BTreeSet::new();
    for rest in code.split(prefix).skip(1) {
        match rest.strip_prefix('{') {
            Some(group) => names.extend(group.split(';').next().unwrap().split(',').map(first_name)),
            None => _ = names.insert(first_name(rest)),
        }
    }
    names
}

#[test]
fn a_module_uses_only_those_in_the_rows_below_its_own() {
    let page = fs::read_to_string("docs/architecture.md").unwrap();
    let table = page.split("## Modules").nth(1).unwrap().split("\n## ").next().unwrap();
    let mut rows = BTreeMap::new();
    for (row, line) in table.lines().filter(|line| line.starts_with("| `")).enumerate() {
        let first_cell = line.split('|').nth(1).unwrap();
        rows.extend(first_cell.split('`').skip(1).step_by(2).map(|module| (module.to_owned(), row)));
    }
    let entries = fs::read_dir("src").unwrap().map(|entry| entry.unwrap().path());
    let mut modules: BTreeSet<String> =
        entries.map(|path| path.file_stem().unwrap().to_str().unwrap().into()).collect();
    modules.retain(|name| !["lib", "main", "architecture", "formats"].contains(&&**name));
    assert_eq!(BTreeSet::from_iter(rows.keys().cloned()), modules);

    for (module, row) in &rows {
        for file in files_in(&Path::new("src").join(module)) {
            for used in names_after("crate::", &code_of(&file)).iter().filter(|used| *used != module) {
                assert!(rows.get(used).is_none_or(|other| other > row), "{file:?} uses `{used}`");
            }
        }
    }
}

#[test]
fn no_file_uses_one_that_uses_it() {
    for root in files_in("src".as_ref()).iter().filter(|file| file.ends_with("mod.rs")) {
        let dir = root.parent().unwrap();
        let root_code = code_of(root);
        let stem = |path: &Path| path.file_stem().unwrap().to_str().unwrap().to_owned();
        let names = BTreeSet::from_iter(fs::read_dir(dir).unwrap().map(|entry| stem(&entry.unwrap().path())));
        // A name that is no file's is exported again by mod.rs, or else defined there.
        let file_of = |name: String| {
            let exports = |file: &&String| names_after(&format!("use {file}::"), &root_code).contains(&name);
            if names.contains(&name) {
                name
            } else {
                names.iter().find(exports).cloned().unwrap_or("mod".into())
            }
        };
        let mut uses = BTreeMap::new();
        for name in names.iter().filter(|name| dir.join(name).with_extension("rs").exists()) {
            let used = match &**name {
                "mod" => names.iter().filter(|other| *other != "mod").cloned().collect(),
                _ => names_after("super::", &code_of(&dir.join(name).with_extension("rs"))),
            };
            uses.insert(
                name.clone(),
                BTreeSet::from_iter(used.into_iter().map(file_of).filter(|used| used != name)),
            );
        }
        // Takes away each file that uses none of those that are left. What remains is in a circle.
        while let Some(leaf) = uses.iter().find(|(_, used)| !used.iter().any(|one| uses.contains_key(one))) {
            let leaf = leaf.0.clone();
            uses.remove(&leaf);
        }
        assert!(uses.is_empty(), "a circle in {dir:?}: {uses:?}");
    }
}
