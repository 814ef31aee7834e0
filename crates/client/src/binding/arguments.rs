//! Converting the arguments of calls.

use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;

use super::value::Value;
use crate::options::to_duration;
use crate::{
    Cursor, EntryKey, Error, Freshness, Importance, Level, MemoryType, NewEntry, SessionOrder,
};

/// Why the arguments of a call were refused. Each message names the parameter.
#[derive(Debug)]
pub enum ArgumentError {
    /// An argument has the wrong type.
    WrongType(String),
    /// A count is negative or too large.
    OutOfRange(String),
    /// An argument breaks one of the client's rules.
    Invalid(Error),
}

impl<E: Into<Error>> From<E> for ArgumentError {
    fn from(error: E) -> Self {
        Self::Invalid(error.into())
    }
}

pub(super) type Converted<T> = Result<T, ArgumentError>;

/// The arguments of a call, by name. Each is taken once, and any that remains is an error.
#[derive(Default)]
pub struct Arguments(pub Vec<(String, Value)>);

impl Arguments {
    /// `None` if it was omitted.
    pub(super) fn take_value(&mut self, name: &str) -> Option<Value> {
        let index = self.0.iter().position(|(given_name, _)| given_name == name)?;
        Some(self.0.swap_remove(index).1)
    }

    /// An omitted argument is null.
    pub(super) fn take_argument<T: FromValue>(&mut self, name: &str) -> Converted<T> {
        T::from_value(name, self.take_value(name).unwrap_or(Value::Null))
    }

    /// An argument that may be omitted, but not be null: a missing owner must not widen a scope.
    pub(super) fn take_name(&mut self, name: &str) -> Converted<Option<String>> {
        self.take_value(name).map(|value| String::from_value(name, value)).transpose()
    }

    pub(super) fn get_value(&self, name: &str) -> &Value {
        let argument = self.0.iter().find(|(given_name, _)| given_name == name);
        argument.map_or(&Value::Null, |(_, value)| value)
    }

    pub(super) fn check_consumed(&self) -> Converted<()> {
        self.0.first().map_or(Ok(()), |(name, _)| {
            Err(ArgumentError::WrongType(format!(
                "unknown or repeated argument {}",
                name.escape_debug()
            )))
        })
    }
}

pub(super) trait FromValue: Sized {
    fn from_value(parameter: &str, value: Value) -> Converted<Self>;
}

pub(super) fn reject_type<T>(parameter: &str, expected: &str, value: &Value) -> Converted<T> {
    let actual = match value {
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::Integer(_) => "an integer",
        Value::Float(_) => "a fraction",
        Value::Text(_) => "a string",
        Value::Bytes(_) => "bytes",
        Value::List(_) => "a list",
        Value::Unsupported(type_name) => type_name,
        _ => "an object",
    };
    Err(ArgumentError::WrongType(format!("{parameter} must be {expected}, not {actual}")))
}

macro_rules! convert_variants {
    ($($target:ty, $expected:literal: $($pattern:pat => $converted:expr),+;)*) => {$(
        impl FromValue for $target {
            fn from_value(parameter: &str, value: Value) -> Converted<Self> {
                match value {
                    $($pattern => Ok($converted),)+
                    other => reject_type(parameter, $expected, &other),
                }
            }
        }
    )*};
}

convert_variants! {
    i64, "an integer": Value::Integer(number) => number;
    EntryKey, "an id or a seq": Value::Text(id) => Self::Id(id), Value::Integer(seq) => Self::Seq(seq.max(0) as u64);
    bool, "a boolean": Value::Bool(flag) => flag;
    f64, "a number": Value::Float(number) => number, Value::Integer(number) => number as f64;
    String, "a string": Value::Text(text) => text;
    PathBuf, "a path": Value::Text(text) => text.into();
    Bytes, "bytes or a string": Value::Bytes(bytes) => bytes, Value::Text(text) => text.into();
    Cursor, "a cursor": Value::Text(text) => text.parse()?;
    MemoryType, "a string": Value::Text(text) => text.parse()?;
    Vec<NewEntry>, "a list of entries": Value::NewEntries(entries) => entries;
}

macro_rules! convert_counts {
    ($($target:ty),*) => {$(
        impl FromValue for $target {
            fn from_value(parameter: &str, value: Value) -> Converted<Self> {
                let Value::Integer(number) = value else { return reject_type(parameter, "an integer", &value) };
                let message = |_| format!("{parameter}={number} must be from 0 to {}", Self::MAX);
                number.try_into().map_err(message).map_err(ArgumentError::OutOfRange)
            }
        }
    )*};
}

convert_counts!(u32, u64, usize);

impl<T: FromValue> FromValue for Option<T> {
    fn from_value(parameter: &str, value: Value) -> Converted<Self> {
        if matches!(value, Value::Null) {
            Ok(None)
        } else {
            T::from_value(parameter, value).map(Some)
        }
    }
}

impl FromValue for Vec<String> {
    fn from_value(parameter: &str, value: Value) -> Converted<Self> {
        let Value::List(values) = value else {
            return reject_type(parameter, "a list of strings", &value);
        };
        let element_name = format!("each of {parameter}");
        values.into_iter().map(|value| String::from_value(&element_name, value)).collect()
    }
}

/// A list, which is empty if it is null.
pub(super) struct List<T>(pub(super) Vec<T>);

impl<T: FromValue> FromValue for List<T> {
    fn from_value(parameter: &str, value: Value) -> Converted<Self> {
        match value {
            Value::Null => Ok(Self(Vec::new())),
            Value::List(values) => values
                .into_iter()
                .map(|value| T::from_value(parameter, value))
                .collect::<Converted<_>>()
                .map(Self),
            other => reject_type(parameter, "a list", &other),
        }
    }
}

impl<A: FromValue, B: FromValue> FromValue for (A, B) {
    fn from_value(parameter: &str, value: Value) -> Converted<Self> {
        let Value::List(values) = value else { return reject_type(parameter, "a pair", &value) };
        match <[Value; 2]>::try_from(values) {
            Ok([first, second]) => {
                Ok((A::from_value(parameter, first)?, B::from_value(parameter, second)?))
            }
            Err(values) => reject_type(parameter, "a pair", &Value::List(values)),
        }
    }
}

/// A number of seconds.
impl FromValue for Duration {
    fn from_value(parameter: &str, value: Value) -> Converted<Self> {
        Ok(to_duration(parameter, f64::from_value(parameter, value)?)?)
    }
}

impl FromValue for Importance {
    fn from_value(parameter: &str, value: Value) -> Converted<Self> {
        Ok(Self::new(f64::from_value(parameter, value)?)?)
    }
}

/// JSON text that the binding has encoded.
pub(super) struct JsonText(pub(super) String);

impl FromValue for JsonText {
    fn from_value(parameter: &str, value: Value) -> Converted<Self> {
        let text = String::from_utf8(Bytes::from_value(parameter, value)?.into());
        Ok(Self(text.map_err(|_| Error::Invalid(format!("{parameter} is not UTF-8")))?))
    }
}

/// One of `choices`, of which the first is the default.
fn convert_choice<T: Clone>(
    parameter: &str,
    name: Option<String>,
    choices: [(&str, T); 2],
    alternatives: &str,
) -> Converted<T> {
    let Some(name) = name else { return Ok(choices[0].1.clone()) };
    let choice =
        choices.into_iter().find(|(choice_name, _)| *choice_name == name).map(|(_, choice)| choice);
    choice.ok_or_else(|| {
        Error::Invalid(format!("{parameter}={name:?} must be {alternatives}")).into()
    })
}

impl FromValue for Level {
    fn from_value(parameter: &str, value: Value) -> Converted<Self> {
        match Option::<String>::from_value(parameter, value)? {
            Some(text) if text.starts_with('{') => Ok(Self::At(text.parse()?)),
            name => convert_choice(
                parameter,
                name,
                [("strict", Self::Strict), ("cached", Self::Cached)],
                r#""strict", "cached" or a cursor"#,
            ),
        }
    }
}

impl FromValue for Freshness {
    fn from_value(parameter: &str, value: Value) -> Converted<Self> {
        let choices = [("strict", Self::Strict), ("cached", Self::Cached)];
        convert_choice(
            parameter,
            FromValue::from_value(parameter, value)?,
            choices,
            r#""strict" or "cached""#,
        )
    }
}

impl FromValue for SessionOrder {
    fn from_value(parameter: &str, value: Value) -> Converted<Self> {
        let choices = [("id", Self::Id), ("recent", Self::Recent)];
        convert_choice(
            parameter,
            FromValue::from_value(parameter, value)?,
            choices,
            r#""id" or "recent""#,
        )
    }
}
