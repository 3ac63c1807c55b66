//! What is wrong at present, and when that is worth a task event. Nomad keeps a task's last ten.

use std::collections::BTreeMap;

use super::Reason;
use crate::fault::Fault;

/// Something that the task's owner should hear.
#[derive(Clone, Debug, PartialEq)]
pub enum Report {
    Replaced(Reason),
    Degraded(Fault),
    Recovered,
    /// The services could not be deregistered, and no further attempt will be made.
    Abandoned(Fault),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Area {
    Login,
    Files,
    Notice,
    Services,
    Outage,
}

#[derive(Debug, Default)]
pub struct Trouble {
    faults: BTreeMap<Area, Fault>,
    /// The areas that have been reported since all was last well, and whether as lasting.
    reported: BTreeMap<Area, bool>,
}

impl Trouble {
    /// A JWT caught half-written, or one lost reply, is over before this many tries.
    const FAILURES_WORTH_REPORTING: u32 = 5;

    /// The most telling fault: one that needs a fix comes before one that may pass.
    pub fn worst(&self) -> Option<&Fault> {
        self.faults.values().min_by_key(|fault| fault.is_transient())
    }

    pub fn is_lasting(&self, area: Area) -> bool {
        self.faults.get(&area).is_some_and(|fault| !fault.is_transient())
    }

    /// One report for a spell of trouble, and one more for each fault in it that will not pass.
    pub fn raise(&mut self, area: Area, fault: Fault, failures: u32) -> Option<Report> {
        let is_news = match fault.is_transient() {
            true => self.reported.is_empty() && failures >= Self::FAILURES_WORTH_REPORTING,
            false => self.reported.get(&area) != Some(&true),
        };
        if is_news {
            self.reported.insert(area, !fault.is_transient());
        }
        self.faults.insert(area, fault.clone());
        is_news.then_some(Report::Degraded(fault))
    }

    /// For a listener who missed the start of the present spell.
    pub fn recap(&self) -> Option<Report> {
        self.worst().filter(|_| !self.reported.is_empty()).cloned().map(Report::Degraded)
    }

    pub fn clear(&mut self, area: Area) -> Option<Report> {
        self.faults.remove(&area);
        let has_recovered = self.faults.is_empty() && !std::mem::take(&mut self.reported).is_empty();
        has_recovered.then_some(Report::Recovered)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fault::Cause;

    #[test]
    fn a_spell_of_trouble_is_reported_once_and_so_is_its_end() {
        let (down, refused) = (Cause::Unreachable.because("down"), Cause::BindingRule.because("refused"));
        let mut trouble = Trouble::default();
        assert_eq!(trouble.raise(Area::Login, down.clone(), 1), None);
        assert_eq!((trouble.recap(), trouble.clear(Area::Login)), (None, None));

        assert_eq!(trouble.raise(Area::Outage, down.clone(), 9), Some(Report::Degraded(down.clone())));
        assert_eq!(trouble.raise(Area::Login, down, 9), None);
        assert_eq!(trouble.clear(Area::Outage), None);
        assert_eq!(trouble.raise(Area::Login, refused.clone(), 10), Some(Report::Degraded(refused.clone())));
        assert_eq!(trouble.raise(Area::Login, refused.clone(), 11), None);
        assert_eq!(trouble.recap(), Some(Report::Degraded(refused)));
        assert_eq!(trouble.clear(Area::Login), Some(Report::Recovered));
        assert_eq!(trouble.clear(Area::Files), None);
    }
}
