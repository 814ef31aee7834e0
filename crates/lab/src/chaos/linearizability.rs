//! Whether the operations on one key are linearizable: whether each can be given one instant between
//! its start and its end such that the model, changed in that order, gives every result.

use std::collections::HashSet;

use super::model::{Observation, Owner, State, Write};

#[derive(Debug, Clone)]
pub(super) enum Effect {
    Write(Write),
    Read(Observation),
}

#[derive(Debug, Clone)]
pub(super) struct Operation {
    pub(super) effect: Effect,
    pub(super) caller: Option<Owner>,
    pub(super) start_micros: u64,
    /// `None` if it may take effect at any later time, or never.
    pub(super) end_micros: Option<u64>,
}

impl Operation {
    fn is_satisfied_read(&self, state: &State) -> bool {
        matches!(&self.effect, Effect::Read(read) if state.satisfies(read, self.caller))
    }
}

/// A possible state, with the indexes of the started operations that have not taken effect in it.
type Configuration = (State, Vec<usize>);

/// The first operation, by its end, that no order explains.
pub(super) fn find_violation(operations: &[Operation]) -> Option<&Operation> {
    let mut events = Vec::new();
    for (index, operation) in operations.iter().enumerate() {
        events.push((operation.start_micros, false, index));
        events.extend(operation.end_micros.map(|end_micros| (end_micros, true, index)));
    }
    events.sort_unstable();
    let mut configurations = vec![Configuration::default()];
    for (_, is_end, index) in events {
        if !is_end {
            for (state, pending) in &mut configurations {
                // No order is lost if a read takes effect as soon as it can.
                pending.extend((!operations[index].is_satisfied_read(state)).then_some(index));
            }
        } else if configurations.iter().any(|(_, pending)| pending.contains(&index)) {
            configurations = complete_operation(operations, index, configurations);
            if configurations.is_empty() {
                return Some(&operations[index]);
            }
        }
    }
    None
}

/// Applies pending writes in every order, until the operation `target_index` has taken effect.
fn complete_operation(
    operations: &[Operation],
    target_index: usize,
    mut frontier: Vec<Configuration>,
) -> Vec<Configuration> {
    let (mut visited, mut completed) = (HashSet::new(), HashSet::new());
    while let Some(configuration) = frontier.pop() {
        let (state, pending) = &configuration;
        if !pending.contains(&target_index) {
            completed.insert(configuration);
        } else if !visited.contains(&configuration) {
            for index in pending {
                let Operation { effect: Effect::Write(write), caller, .. } = &operations[*index]
                else {
                    continue;
                };
                let Some(next_state) = state.apply_write(write, *caller) else { continue };
                let mut next_pending = pending.clone();
                next_pending.retain(|other| {
                    other != index && !operations[*other].is_satisfied_read(&next_state)
                });
                frontier.push((next_state, next_pending));
            }
            visited.insert(configuration);
        }
    }
    completed.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn make_append(values: &[u64]) -> Effect {
        Effect::Write(Write::Append { values: values.into(), row: None, expected: None })
    }

    fn make_read(values: &[u64]) -> Effect {
        Effect::Read(Observation::Tail { length: values.len(), limit: 9, values: values.into() })
    }

    fn make_operation(effect: Effect, start_micros: u64, end_micros: u64) -> Operation {
        Operation { effect, caller: None, start_micros, end_micros: Some(end_micros) }
    }

    #[test]
    fn read_may_miss_only_concurrent_or_unfinished_write() {
        let is_linearizable = |end_micros, values: &[u64]| {
            let append = Operation { end_micros, ..make_operation(make_append(&[7]), 0, 0) };
            find_violation(&[append, make_operation(make_read(values), 5, 9)]).is_none()
        };
        assert!(is_linearizable(Some(4), &[7]) && is_linearizable(Some(6), &[]));
        assert!(is_linearizable(None, &[]) && is_linearizable(None, &[7]));
        assert!(!is_linearizable(Some(4), &[]) && !is_linearizable(None, &[7, 7]));
    }

    #[test]
    fn append_cursor_must_hold_at_some_instant_of_the_call() {
        let is_linearizable = |length| {
            let replace = Write::Replace { prefix: [1, 2].into(), values: vec![8] };
            let contains = Observation::Contains { length, values: vec![3] };
            find_violation(&[
                make_operation(make_append(&[1, 2]), 0, 1),
                make_operation(make_append(&[3]), 2, 9),
                make_operation(Effect::Read(contains), 2, 9),
                make_operation(Effect::Write(replace), 5, 6),
            ])
            .is_none()
        };
        assert_eq!([1, 2, 3, 4].map(is_linearizable), [false, true, true, false]);
    }

    #[test]
    fn only_the_first_owner_may_read_or_write() {
        let is_linearizable = |effect, caller| {
            let append = make_operation(make_append(&[7]), 0, 1);
            find_violation(&[
                Operation { caller: Some(Owner::Ada), ..append },
                Operation { caller, ..make_operation(effect, 2, 3) },
            ])
            .is_none()
        };
        let callers = [None, Some(Owner::Ada), Some(Owner::Bob)];
        for effect in [make_read(&[7]), make_append(&[8]), Effect::Write(Write::Clear)] {
            let results = callers.map(|caller| is_linearizable(effect.clone(), caller));
            assert_eq!(results, [true, true, false], "{effect:?}");
        }
        let may_be_denied =
            |owner| is_linearizable(Effect::Read(Observation::NotOwnedBy(owner)), None);
        assert_eq!([Owner::Ada, Owner::Bob].map(may_be_denied), [false, true]);
    }

    #[test]
    fn scoped_write_does_not_adopt_session_without_owner() {
        let unscoped = make_operation(make_append(&[7]), 0, 1);
        let caller = Some(Owner::Ada);
        let scoped = Operation { caller, ..make_operation(make_append(&[8]), 2, 3) };
        assert!(find_violation(&[unscoped, scoped]).is_some());
    }

    #[test]
    fn two_appends_at_one_cursor_cannot_both_succeed() {
        let appends = [1, 2].map(|value| {
            let write = Write::Append { values: vec![value], row: None, expected: Some([].into()) };
            make_operation(Effect::Write(write), 0, 9)
        });
        assert!(find_violation(&appends[..1]).is_none() && find_violation(&appends).is_some());
    }
}
