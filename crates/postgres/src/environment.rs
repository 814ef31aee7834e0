//! Environment variables. A host such as Bun or a Node worker keeps its own, which the process's
//! environment lacks.

use std::cell::RefCell;

type VariableReader = Box<dyn Fn(&str) -> Option<String>>;

thread_local! {
    static READER: RefCell<Option<VariableReader>> = const { RefCell::new(None) };
}

/// Replaces the process's environment for the clients that this thread creates.
pub fn set_variable_reader(reader: impl Fn(&str) -> Option<String> + 'static) {
    READER.set(Some(Box::new(reader)));
}

/// `None` if the variable `name` is not set, or is not UTF-8.
pub fn read_variable(name: &str) -> Option<String> {
    READER.with_borrow(|reader| {
        reader.as_ref().map_or_else(|| std::env::var(name).ok(), |read| read(name))
    })
}
