//! What the replies so far say about Consul's token table.

/// The table's index rises with each write to any token. It falls only when a snapshot is restored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TokenTable {
    pub index: u64,
    /// How many restores have been noticed.
    pub restores: u64,
}

impl TokenTable {
    /// Takes in the index of a reply. `at_request` is this value as it was when the request was sent.
    pub fn observe(&mut self, at_request: Self, index: u64) {
        if self.restores != at_request.restores {
            // The reply may describe the table before the restore, so it says nothing about this one.
            return;
        }
        if index < at_request.index {
            self.restores += 1;
            self.index = index;
        } else {
            // Replies can overtake each other, so the highest index is the latest.
            self.index = self.index.max(index);
        }
    }

    /// Counts a restore that showed in another way than by the index. Many requests that were open at
    /// once report the same restore, so only the first of them counts.
    pub fn note_restore(&mut self, at_request: Self) {
        if self.restores == at_request.restores {
            self.restores += 1;
            self.index = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const AT_TEN: TokenTable = TokenTable { index: 10, restores: 0 };

    #[test]
    fn a_reply_that_was_overtaken_is_no_restore() {
        let mut table = AT_TEN;
        table.observe(AT_TEN, 12);
        table.observe(AT_TEN, 11);
        assert_eq!(table, TokenTable { index: 12, restores: 0 });
    }

    #[test]
    fn a_restore_counts_once_and_late_replies_do_not_undo_it() {
        let mut table = AT_TEN;
        table.observe(AT_TEN, 4);
        table.observe(AT_TEN, 4);
        table.note_restore(AT_TEN);
        table.observe(AT_TEN, 10);
        assert_eq!(table, TokenTable { index: 4, restores: 1 });
    }
}
