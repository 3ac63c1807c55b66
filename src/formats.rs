//! Opens the samples in `tests/formats`, and checks that nothing in them is lost.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;

use crate::state::Records;

pub fn samples(name: &str) -> Vec<Json> {
    let lines = std::fs::read_to_string(format!("tests/formats/1/{name}.jsonl")).unwrap();
    let samples: Vec<_> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(!samples.is_empty());
    samples
}

pub fn assert_records_open<T: Serialize + DeserializeOwned>(name: &str) {
    let dir = tempfile::tempdir().unwrap();
    for sample in samples(name) {
        std::fs::write(dir.path().join(name), sample.to_string()).unwrap();
        let record: T = Records::open(dir.path()).unwrap().read(name).unwrap().unwrap();
        assert_eq!(serde_json::to_value(record).unwrap(), sample["record"]);
    }
}
