//! Parameters that are not one required or nullable argument.

use std::time::Duration;

use super::arguments::{
    ArgumentError, Arguments, Converted, FromValue, JsonText, List, reject_type,
};
use super::value::Value;
use crate::{
    AppendOptions, Budget, Bytes, Cursor, EntryKey, Importance, LoadPolicy, MemoryAttributes,
    MemoryFilter, MemoryOrder, MemoryType, MemoryUpdate, NewEntry, NewMemory, PageRange,
    PrefixFilter, SessionFilter, SessionOrder, SessionWrite, Truncation, TtlUpdate,
};

/// One named argument, or a struct of several.
pub(super) trait Parameter: Sized {
    fn take_from(arguments: &mut Arguments, name: &str) -> Converted<Self>;
}

impl<T: FromValue> Parameter for T {
    fn take_from(arguments: &mut Arguments, name: &str) -> Converted<Self> {
        arguments.take_argument(name.trim_start_matches("r#"))
    }
}

/// An argument for which omitting it differs from null.
pub(super) struct Omittable<T>(pub(super) Option<T>);

impl<T: FromValue> Parameter for Omittable<T> {
    fn take_from(arguments: &mut Arguments, name: &str) -> Converted<Self> {
        Ok(Self(arguments.take_value(name).map(|value| T::from_value(name, value)).transpose()?))
    }
}

/// Defines structs whose fields are passed as arguments. Their `owner` is that of the scope.
macro_rules! define_parameter_groups {
    ($($target:ty { $($parameter:ident: $parameter_type:ty),* } => $built:expr;)*) => {$(
        impl Parameter for $target {
            fn take_from(arguments: &mut Arguments, _: &str) -> Converted<Self> {
                $(let $parameter: $parameter_type = Parameter::take_from(arguments, stringify!($parameter))?;)*
                Ok($built)
            }
        }
    )*};
}
pub(super) use define_parameter_groups;

/// An argument that is an object of the arguments of `T`.
pub(super) struct Fields<T>(pub(super) T);

impl<T: Parameter> FromValue for Fields<T> {
    fn from_value(parameter: &str, value: Value) -> Converted<Self> {
        let Value::Fields(fields) = value else {
            return reject_type(parameter, "an object", &value);
        };
        let arguments = &mut Arguments(fields);
        let group = T::take_from(arguments, parameter)?;
        arguments.check_consumed().map(|()| Self(group))
    }
}

impl<T> List<Fields<T>> {
    pub(super) fn into_groups(self) -> Vec<T> {
        self.0.into_iter().map(|fields| fields.0).collect()
    }
}

/// A write with the session that it is for.
pub(super) struct NamedWrite {
    pub(super) id: String,
    pub(super) parent: Option<String>,
    pub(super) write: SessionWrite,
}

define_parameter_groups! {
    AppendOptions { expected: Option<Cursor>, row: Option<Bytes>, expected_row_version: Option<u64>, requires_new_ids: Option<bool> } => {
        Self { expected, row, expected_row_version, requires_new_ids: requires_new_ids.unwrap_or(false) }
    };
    SessionWrite {
        at: Option<Cursor>, from_id: Option<EntryKey>, updated: List<EntryKey>, updates: Option<Vec<NewEntry>>, removed: List<EntryKey>,
        entries: Option<Vec<NewEntry>>, options: AppendOptions
    } => {
        if at.is_some() && from_id.is_some() {
            return Err(ArgumentError::WrongType("at and from_id exclude each other".into()));
        }
        let (truncation, updates) = (at.map(Truncation::After).or(from_id.map(Truncation::From)), updated.0.into_iter().zip(updates.unwrap_or_default()).collect());
        Self { truncation, updates, removed: removed.0, entries: entries.unwrap_or_default(), options, base: None }
    };
    NamedWrite { id: String, parent: Option<String>, write: SessionWrite } => Self { id, parent, write };
    Budget { max_entries: Option<u64>, max_tokens: Option<u64> } => Self { max_entries, max_tokens };
    PageRange {
        after: Option<u64>, limit: Option<usize>, at: Option<Cursor>, before: Option<u64>, from_end: Option<bool>
    } => {
        let before = before.or((from_end == Some(true)).then_some(u64::MAX));
        Self { at, after: after.unwrap_or(0), before, limit: limit.unwrap_or(Self::default().limit) }
    };
    SessionFilter {
        after: Option<String>, limit: Option<usize>, order: SessionOrder, parent: Option<String>, prefix: Option<String>
    } => Self { owner: None, parent, prefix, order, after, limit: limit.unwrap_or(Self::default().limit) };
    MemoryFilter {
        r#type: Option<MemoryType>, metadata: Option<JsonText>, prefix: Option<String>, offset: Option<usize>
    } => {
        let metadata = metadata.map(|json| json.0);
        Self { kind: r#type, metadata, prefix, offset: offset.unwrap_or(0), ..Self::default() }
    };
    MemoryOrder { order: SessionOrder } => if order == SessionOrder::Recent { Self::Recent } else { Self::Id };
    PrefixFilter { prefix: Option<String>, after: Option<String>, limit: Option<usize> } => {
        Self { owner: None, prefix, after, limit: limit.unwrap_or(Self::default().limit) }
    };
    MemoryUpdate {
        content: Option<String>, r#type: Option<MemoryType>, importance: Option<f64>, half_life_days: Option<f64>,
        sensitive: Option<bool>, metadata: Option<JsonText>, expires_in: Omittable<Option<Duration>>
    } => {
        let metadata = metadata.map(|json| json.0);
        let expires_in = expires_in.0.map(|time| time.unwrap_or(NewMemory::NO_EXPIRY));
        Self { content, kind: r#type, importance, half_life_days, sensitive, metadata, expires_in, ..Self::default() }
    };
    NewMemory { id: Option<String>, age_days: Option<f64>, fields: MemoryUpdate } => {
        let defaults = Self::new(String::from_value("content", fields.content.into())?);
        Self {
            id,
            kind: fields.kind.unwrap_or(defaults.kind),
            importance: fields.importance.unwrap_or(defaults.importance),
            half_life_days: fields.half_life_days.unwrap_or(defaults.half_life_days),
            age_days: age_days.unwrap_or(defaults.age_days),
            sensitive: fields.sensitive.unwrap_or(defaults.sensitive),
            metadata: fields.metadata,
            expires_in: fields.expires_in,
            ..defaults
        }
    };
    TtlUpdate { r#type: Option<MemoryType>, importance: Option<Importance>, accesses: Option<u32> } => {
        Self { accesses, importance, kind: r#type }
    };
    MemoryAttributes { fields: TtlUpdate, age_days: Option<f64>, half_life_days: Option<f64> } => {
        let defaults = Self::default();
        Self {
            kind: fields.kind.unwrap_or(defaults.kind),
            importance: fields.importance.unwrap_or(defaults.importance),
            accesses: fields.accesses.unwrap_or(defaults.accesses),
            age_days: age_days.unwrap_or(defaults.age_days),
            half_life_days: half_life_days.unwrap_or(defaults.half_life_days),
        }
    };
    LoadPolicy {
        ttl: Duration, stale: Option<Duration>, absent_ttl: Option<Duration>, jitter: Option<f64>, public: Option<bool>,
        load_timeout: Option<Duration>
    } => {
        let defaults = Self::new(ttl);
        Self {
            ttl,
            stale: stale.unwrap_or(defaults.stale),
            absent_ttl: absent_ttl.unwrap_or(defaults.absent_ttl),
            jitter: jitter.unwrap_or(defaults.jitter),
            public: public.unwrap_or(defaults.public),
            load_timeout: load_timeout.unwrap_or(defaults.load_timeout),
        }
    };
}

impl FromValue for Vec<NewMemory> {
    fn from_value(parameter: &str, value: Value) -> Converted<Self> {
        let reject_type =
            || ArgumentError::WrongType(format!("{parameter} must be a list of memories"));
        let Value::List(values) = value else { return Err(reject_type()) };
        let convert_memory = |value| {
            let Value::Fields(fields) = value else { return Err(reject_type()) };
            let arguments = &mut Arguments(fields);
            let memory = NewMemory::take_from(arguments, parameter)?;
            let owner = arguments.take_name("owner")?;
            arguments.check_consumed().map(|()| NewMemory { owner, ..memory })
        };
        values.into_iter().map(convert_memory).collect()
    }
}

/// Converts and validates the arguments of `calculate_ttl`, for a calculation without a server.
pub fn convert_memory_attributes(
    mut arguments: Arguments,
) -> Result<MemoryAttributes, ArgumentError> {
    let attributes = Parameter::take_from(&mut arguments, "attributes")?;
    arguments.check_consumed()?;
    crate::memory::check_attributes(&attributes)?;
    Ok(attributes)
}
