//! Walks a stack as libpam does, along every path that its modules' return codes allow.

use anyhow::{Result, ensure};

use super::control::{Action, ReturnCode};
use super::expand::Entry;

const MAX_TRACES: usize = 4096;

/// One path through a stack. The numbers are indexes of its entries.
#[derive(Clone, Default)]
pub struct Trace {
    pub calls: Vec<(usize, ReturnCode)>,
    state: State,
    /// The states at the start of the substacks that the path is in.
    substack_states: Vec<State>,
    next_index: usize,
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Undecided,
    Positive(ReturnCode),
    Failed {
        index: usize,
        code: ReturnCode,
    },
}

impl Trace {
    /// sshd treats an expired password as success, and has the user change it.
    pub fn is_success(&self) -> bool {
        matches!(
            self.state,
            State::Positive(ReturnCode::Success | ReturnCode::NewAuthtokReqd)
                | State::Failed { code: ReturnCode::NewAuthtokReqd, .. }
        )
    }

    /// The rule that failed the stack, or else the last one that ran.
    pub fn get_deciding_index(&self) -> Option<usize> {
        match self.state {
            State::Failed { index, .. } => Some(index),
            _ => self.calls.last().map(|&(index, _)| index),
        }
    }

    fn apply(mut self, entries: &[Entry], index: usize, code: ReturnCode) -> Self {
        let Entry { rule, level, .. } = &entries[index];
        // An invalid control field fails on every code.
        let action = rule.get_control().map_or(Action::Bad, |control| control.get_action(code));
        let rest = entries.iter().enumerate().skip(index + 1);
        let level_end =
            rest.clone().find(|(_, e)| e.level < *level).map_or(entries.len(), |(i, _)| i);
        self.calls.push((index, code));
        self.next_index = index + 1;
        match action {
            Action::Ignore => {}
            Action::Reset => {
                self.state =
                    level.checked_sub(1).map_or_default(|outer| self.substack_states[outer]);
            }
            Action::Ok | Action::Done => {
                if matches!(self.state, State::Undecided | State::Positive(ReturnCode::Success)) {
                    self.state = State::Positive(code);
                }
                if action == Action::Done && matches!(self.state, State::Positive(_)) {
                    self.next_index = level_end;
                }
            }
            Action::Bad | Action::Die => {
                if !matches!(self.state, State::Failed { .. }) {
                    self.state = State::Failed { index, code };
                }
                if action == Action::Die {
                    self.next_index = level_end;
                }
            }
            Action::Jump(count) => {
                let siblings = rest.take(level_end - index - 1).filter(|(_, e)| e.level == *level);
                let target = siblings.map(|(i, _)| i).chain([level_end]).nth(count);
                // A jump past the end fails the stack, for root too.
                if target.is_none() {
                    self.state = State::Failed { index, code: ReturnCode::PermDenied };
                }
                self.next_index = target.unwrap_or(level_end);
            }
        }
        self
    }
}

/// `predict` gives the codes that a rule's module may return.
pub fn trace_stack(
    entries: &[Entry],
    predict: impl Fn(&Entry) -> Vec<ReturnCode>,
) -> Result<Vec<Trace>> {
    let codes: Vec<_> = entries.iter().map(predict).collect();
    let (mut pending, mut finished) = (vec![Trace::default()], Vec::new());
    while let Some(mut trace) = pending.pop() {
        let index = trace.next_index;
        match entries.get(index) {
            None => finished.push(trace),
            Some(entry) if entry.rule.is_substack() => {
                trace.substack_states.truncate(entry.level);
                trace.substack_states.push(trace.state);
                trace.next_index += 1;
                pending.push(trace);
            }
            Some(_) => {
                pending.extend(codes[index].iter().map(|&c| trace.clone().apply(entries, index, c)))
            }
        }
        ensure!(
            finished.len() <= MAX_TRACES,
            "the stack has more than {MAX_TRACES} possible paths"
        );
    }
    Ok(finished)
}
