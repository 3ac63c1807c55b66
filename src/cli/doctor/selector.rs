//! The selector of a binding rule, such as `"nomad_service" not in value and value.nomad_namespace == prod`.
//!
//! Consul cannot be asked what a rule would give without a real JWT, so this works it out. Whatever it does not
//! understand gives `None`, and never a guess.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::vec;

use regex_lite::Regex;

/// By the name that the auth method maps each claim to. `None` is a claim whose value we cannot know.
pub type Values = BTreeMap<String, Option<String>>;

const DEEPEST_NESTING: usize = 32;

#[derive(Clone, Debug, PartialEq)]
enum Token {
    Word(String),
    Quoted(String),
}

pub fn matches(selector: &str, values: &Values) -> Option<bool> {
    if selector.trim().is_empty() {
        return Some(true);
    }
    let mut parser = Parser { tokens: tokens(selector)?.into_iter().peekable(), values };
    let outcome = parser.any_of(0).ok()?;
    if parser.tokens.peek().is_some() { None } else { outcome }
}

fn tokens(text: &str) -> Option<Vec<Token>> {
    let token = Regex::new(r#"^(?:"(?:[^"\\]|\\.)*"|`[^`]*`|[()]|[=!]=|[\w./-]+)"#).ok()?;
    let (mut tokens, mut rest) = (Vec::new(), text.trim_start());
    while !rest.is_empty() {
        let found = token.find(rest)?.as_str();
        tokens.push(match found.as_bytes()[0] {
            b'"' => Token::Quoted(serde_json::from_str(found).ok()?),
            b'`' => Token::Quoted(found.trim_matches('`').into()),
            _ => Token::Word(found.into()),
        });
        rest = rest[found.len()..].trim_start();
    }
    Some(tokens)
}

struct Parser<'a> {
    tokens: Peekable<vec::IntoIter<Token>>,
    values: &'a Values,
}

struct UnknownSyntax;

/// `None` if it depends on a value that we cannot know.
type Outcome = Result<Option<bool>, UnknownSyntax>;

impl Parser<'_> {
    fn any_of(&mut self, depth: usize) -> Outcome {
        let mut outcome = self.all_of(depth)?;
        while self.take("or") {
            outcome = match (outcome, self.all_of(depth)?) {
                (Some(true), _) | (_, Some(true)) => Some(true),
                (Some(false), Some(false)) => Some(false),
                _ => None,
            };
        }
        Ok(outcome)
    }

    fn all_of(&mut self, depth: usize) -> Outcome {
        let mut outcome = self.term(depth)?;
        while self.take("and") {
            outcome = match (outcome, self.term(depth)?) {
                (Some(false), _) | (_, Some(false)) => Some(false),
                (Some(true), Some(true)) => Some(true),
                _ => None,
            };
        }
        Ok(outcome)
    }

    fn term(&mut self, depth: usize) -> Outcome {
        if depth > DEEPEST_NESTING {
            return Err(UnknownSyntax);
        }
        if self.take("not") {
            return Ok(self.term(depth + 1)?.map(|holds| !holds));
        }
        if self.take("(") {
            let outcome = self.any_of(depth + 1)?;
            return if self.take(")") { Ok(outcome) } else { Err(UnknownSyntax) };
        }
        self.comparison()
    }

    fn comparison(&mut self) -> Outcome {
        let left = self.text()?;
        let is_negated = self.take("not");
        let (operator, right) = (self.text()?, self.text()?);
        let holds = match (&*operator, is_negated) {
            ("==", false) => self.equals(&left, &right),
            ("!=", false) => self.equals(&left, &right).map(|holds| !holds),
            ("in", _) => self.contains(&right, &left),
            ("contains", _) => self.contains(&left, &right),
            ("matches", _) => {
                self.value(&left).zip(Regex::new(&right).ok()).map(|(value, by)| by.is_match(value))
            }
            _ => return Err(UnknownSyntax),
        };
        Ok(holds.map(|holds| holds != is_negated))
    }

    /// A claim that the JWT lacks equals nothing, not even the empty text.
    fn equals(&self, selector: &str, text: &str) -> Option<bool> {
        match self.values.get(selector.strip_prefix("value.")?) {
            Some(value) => Some(value.as_ref()? == text),
            None => Some(false),
        }
    }

    fn contains(&self, selector: &str, text: &str) -> Option<bool> {
        if selector != "value" {
            return Some(self.value(selector)?.contains(text));
        }
        match self.values.get(text) {
            Some(Some(_)) => Some(true),
            Some(None) => None,
            None => Some(false),
        }
    }

    fn value(&self, selector: &str) -> Option<&str> {
        self.values.get(selector.strip_prefix("value.")?)?.as_deref()
    }

    fn take(&mut self, word: &str) -> bool {
        self.tokens.next_if(|token| matches!(token, Token::Word(next) if next == word)).is_some()
    }

    fn text(&mut self) -> Result<String, UnknownSyntax> {
        match self.tokens.next() {
            Some(Token::Word(text) | Token::Quoted(text)) => Ok(text),
            None => Err(UnknownSyntax),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn outcome(selector: &str) -> Option<bool> {
        matches(selector, &[("job".into(), Some("web-1".into())), ("alloc".into(), None)].into())
    }

    #[test]
    fn only_what_is_certain_is_answered() {
        for (selector, expected) in [
            (" ", Some(true)),
            ("\"job\" in value and service not in value", Some(true)),
            ("value.job==\"web-1\"", Some(true)),
            ("value.service != \"\"", Some(true)),
            ("value.job not matches `^web-\\d$`", Some(false)),
            ("not (eb in value.job or value.alloc == a)", Some(false)),
            ("value.alloc == a and value.job == db", Some(false)),
            ("value.job == db and value.job == x or value contains job", Some(true)),
            ("value.alloc == a", None),
            ("admins in list.groups", None),
            ("value.job is empty", None),
            ("(value.job == db", None),
        ] {
            assert_eq!(outcome(selector), expected, "{selector}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn not_turns_any_answer_round(words in "((job|value|value\\.job|in|not|and|or|==|\"é\"|`\\(`) ){1,7}") {
            prop_assert_eq!(outcome(&format!("not ({words})")), outcome(&words).map(|holds| !holds));
        }
    }
}
