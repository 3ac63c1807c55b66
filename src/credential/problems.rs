//! What is wrong at present, and when that is worth a task event. Nomad keeps only a task's last ten.

use std::collections::BTreeMap;

use crate::fault::Fault;

/// A JWT caught half-written, or one lost reply, is over before this many tries.
const FAILURES_WORTH_REPORTING: u32 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Area {
    Login,
    Files,
    Notice,
    Services,
    Outage,
    Logout,
    Store,
}

#[derive(Debug, Default)]
pub struct Problems {
    faults: BTreeMap<Area, Fault>,
    /// The areas that have been reported since all was last well, and whether as transient.
    reported: BTreeMap<Area, bool>,
}

impl Problems {
    /// The most telling fault: one that needs a fix comes before a transient one.
    pub fn worst(&self) -> Option<&Fault> {
        self.faults.values().min_by_key(|fault| fault.is_transient())
    }

    pub fn of(&self, area: Area) -> Option<&Fault> {
        self.faults.get(&area)
    }

    /// Returns whether to report it: once until all is well again, and once more for each area whose
    /// fault needs a fix.
    pub fn raise(&mut self, area: Area, fault: Fault, failures: u32) -> bool {
        let is_news = if fault.is_transient() {
            self.reported.is_empty() && failures >= FAILURES_WORTH_REPORTING
        } else {
            self.reported.get(&area) != Some(&false)
        };
        if is_news {
            self.reported.insert(area, fault.is_transient());
        }
        self.faults.insert(area, fault);
        is_news
    }

    /// The fault to repeat for a listener who missed the report.
    pub fn recap(&self) -> Option<&Fault> {
        if self.reported.is_empty() { None } else { self.worst() }
    }

    /// Returns whether to report that all is well again.
    pub fn clear(&mut self, area: Area) -> bool {
        self.faults.remove(&area);
        let has_recovered = self.faults.is_empty() && !self.reported.is_empty();
        if has_recovered {
            self.reported.clear();
        }
        has_recovered
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fault::Cause;

    #[test]
    fn a_short_failure_is_not_reported() {
        let mut problems = Problems::default();
        assert!(!problems.raise(Area::Login, Cause::Unreachable.because("down"), 1));
        assert_eq!(problems.recap(), None);
        assert!(!problems.clear(Area::Login));
    }

    #[test]
    fn a_lasting_failure_is_reported_once_and_so_is_its_end() {
        let (down, refused) = (Cause::Unreachable.because("down"), Cause::BindingRule.because("refused"));
        let mut problems = Problems::default();
        assert!(problems.raise(Area::Outage, down.clone(), 9));
        assert!(!problems.raise(Area::Login, down, 9));
        assert!(!problems.clear(Area::Outage));
        assert!(problems.raise(Area::Login, refused.clone(), 10));
        assert!(!problems.raise(Area::Login, refused.clone(), 11));
        assert_eq!(problems.recap(), Some(&refused));
        assert!(problems.clear(Area::Login));
        assert!(!problems.clear(Area::Files));
    }
}
