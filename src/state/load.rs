//! Opening every record of a state directory, whatever its format. Nothing is changed on disk.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::common::ExtraFile;
use super::directory::{FILES, LOGINS, TASK_FILE, TASKS, TOKENS};
use super::format2::{LoginRecord, TaskRecord, TokenRecord};
use super::migrate;
use super::records::{Records, Unreadable};
use crate::dir::is_missing;

#[derive(Default)]
pub struct Saved {
    /// By file name.
    pub tokens: BTreeMap<String, SavedToken>,
    pub logins: BTreeMap<String, LoginRecord>,
    /// By directory name. `None` where a crash left a directory without its record.
    pub tasks: BTreeMap<String, Option<SavedTask>>,
    /// The records that could not be read.
    pub refused: BTreeMap<PathBuf, anyhow::Error>,
}

pub struct SavedToken {
    pub record: TokenRecord,
    pub extra_files: Vec<ExtraFile>,
}

pub struct SavedTask {
    pub record: TaskRecord,
    /// Records for a companion's tasks, to be used for those that have none in `tokens/`.
    pub served: Vec<SavedToken>,
}

pub fn load(dir: &Path) -> Result<Saved> {
    let mut saved = Saved::default();
    for name in names(&dir.join(TOKENS))? {
        match load_token(dir, &name) {
            Ok(Some(token)) => _ = saved.tokens.insert(name, token),
            Ok(None) => {}
            Err(error) => _ = saved.refused.insert(dir.join(TOKENS).join(name), error),
        }
    }
    for name in names(&dir.join(LOGINS))? {
        match Records::open(&dir.join(LOGINS))?.read(&name) {
            Ok(Some(login)) => _ = saved.logins.insert(name, login),
            Ok(None) => {}
            Err(error) => _ = saved.refused.insert(dir.join(LOGINS).join(name), error),
        }
    }
    for name in names(&dir.join(TASKS))? {
        let path = dir.join(TASKS).join(&name);
        match load_task(&path) {
            Ok(task) => _ = saved.tasks.insert(name, task),
            Err(error) => _ = saved.refused.insert(path, error),
        }
    }
    Ok(saved)
}

impl Saved {
    /// Fails if there is a record that another release may be able to read, and this one cannot.
    pub fn require_all_readable(self) -> Result<()> {
        for (path, error) in self.refused {
            let is_beyond_repair = matches!(error.downcast_ref(), Some(Unreadable::NotJson { .. }));
            // A running daemon removes records while we read.
            if !is_beyond_repair && path.exists() {
                return Err(error);
            }
        }
        Ok(())
    }
}

fn names(dir: &Path) -> Result<Vec<String>> {
    match Records::open(dir) {
        Ok(records) => records.names(),
        Err(error) if is_missing(&error) => Ok(Vec::new()),
        Err(error) => Err(error),
    }
}

fn load_token(dir: &Path, name: &str) -> Result<Option<SavedToken>> {
    let Some(raw) = Records::open(&dir.join(TOKENS))?.read_raw(name)? else { return Ok(None) };
    if raw.format == 1 {
        let (record, extra_files) = migrate::token(raw.parse()?);
        return Ok(Some(SavedToken { record, extra_files }));
    }
    let record: TokenRecord = raw.parse()?;
    let mut extra_files = Vec::new();
    if record.spec.files.has_extra {
        let read = Records::open(&dir.join(FILES))?.read(name)?;
        extra_files = read.with_context(|| format!("{:?} is missing", dir.join(FILES).join(name)))?;
    }
    Ok(Some(SavedToken { record, extra_files }))
}

fn load_task(dir: &Path) -> Result<Option<SavedTask>> {
    let Some(raw) = Records::open(dir)?.read_raw(TASK_FILE)? else { return Ok(None) };
    if raw.format > 1 {
        return Ok(Some(SavedTask { record: raw.parse()?, served: Vec::new() }));
    }
    let (record, served) = migrate::task(raw.parse()?);
    let served = served.into_iter().map(|(record, extra_files)| SavedToken { record, extra_files });
    Ok(Some(SavedTask { record, served: served.collect() }))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use serde::Serialize;
    use serde::de::DeserializeOwned;
    use serde_json::{Value as Json, json};

    use super::*;
    use crate::formats::samples;
    use crate::state::StopRecord;

    fn load_with(files: &[(&str, &Json)]) -> Saved {
        let dir = tempfile::tempdir().unwrap();
        for (path, content) in files {
            let path = dir.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content.to_string()).unwrap();
        }
        let saved = load(dir.path()).unwrap();
        assert!(saved.refused.is_empty(), "{:?}", saved.refused);
        saved
    }

    /// The samples of format 2 begin with those of format 1, migrated.
    #[test]
    fn each_released_token_record_opens_whole() {
        let files = &samples(2, "files")[0];
        let current = samples(2, "token");
        for (sample, expected) in samples(1, "token").iter().zip(&current).chain(current.iter().zip(&current))
        {
            let saved = load_with(&[("tokens/a.json", sample), ("files/a.json", files)]);
            let SavedToken { record, extra_files } = &saved.tokens["a.json"];
            assert_eq!(
                (json!(record), json!(extra_files)),
                (expected["record"].clone(), files["record"].clone())
            );
        }
    }

    #[test]
    fn each_released_task_record_opens_whole() {
        let current = samples(2, "task");
        for (sample, expected) in samples(1, "task").iter().zip(&current).chain(current.iter().zip(&current))
        {
            let saved = load_with(&[("tasks/a/task.json", sample)]);
            let SavedTask { record, served } = saved.tasks["a"].as_ref().unwrap();
            assert_eq!(json!(record), expected["record"]);
            let specs = sample["record"]["kind"]["companion"]["served"].as_array().into_iter().flatten();
            let dirs = specs.filter(|_| sample["format"] == 1).map(|spec| spec["dir"].clone());
            assert_eq!(
                Vec::from_iter(served.iter().map(|one| json!(one.record.spec.dir))),
                Vec::from_iter(dirs)
            );
        }
    }

    #[test]
    fn each_released_login_record_opens_whole() {
        for sample in samples(2, "login") {
            assert_eq!(json!(load_with(&[("logins/a.json", &sample)]).logins["a.json"]), sample["record"]);
        }
    }

    #[test]
    fn released_exits_and_stops_open_whole() {
        fn assert_open<T: Serialize + DeserializeOwned>(name: &str) {
            let dir = tempfile::tempdir().unwrap();
            for sample in samples(1, name) {
                fs::write(dir.path().join(name), sample.to_string()).unwrap();
                let record: T = Records::open(dir.path()).unwrap().read(name).unwrap().unwrap();
                assert_eq!(json!(record), sample["record"]);
            }
        }
        assert_open::<crate::supervisor::Exit>("exit");
        assert_open::<StopRecord>("stop");
    }
}
