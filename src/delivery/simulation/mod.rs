//! The promises, checked over seeded histories. The real loops run on a virtual clock, against a Consul,
//! a task and a disk that fail, lose replies and are slow. The daemon crashes, and comes back with only
//! what it had stored.

mod history;
mod world;

use history::run_histories;
use world::Defect;

const HISTORIES: u64 = 1000;

#[test]
fn the_promises_hold_in_every_history() {
    let totals = run_histories(0..HISTORIES, Defect::None).unwrap();
    println!("{totals:?}");
    assert!(
        totals.notices > 2 * HISTORIES && totals.crashes > HISTORIES,
        "the histories are too tame: {totals:?}"
    );
}

#[test]
fn it_finds_a_token_that_waits_for_a_slow_notice() {
    let broken = run_histories(0..HISTORIES, Defect::OneActionAtATime).unwrap_err();
    assert!(broken.contains("the files hold a dead token") || broken.contains("has lapsed"), "{broken}");
}

#[test]
fn it_finds_a_record_that_is_not_stored_when_there_is_room_again() {
    let broken = run_histories(0..HISTORIES, Defect::NoStoreRetry).unwrap_err();
    assert!(broken.contains("the record is out of date"), "{broken}");
}
