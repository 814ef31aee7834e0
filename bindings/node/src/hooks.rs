//! The JavaScript functions that the native code calls, and the errors that it throws.

use std::sync::Arc;

use agemem_client::Error;
use agemem_client::binding::ArgumentError;
use napi::bindgen_prelude::*;
use napi::threadsafe_function::{ThreadsafeFunction, ThreadsafeFunctionCallMode};

/// A failure in either language.
pub(crate) enum Failure {
    Native(ArgumentError),
    JavaScript(napi::Error),
}

pub(crate) type Fallible<T> = std::result::Result<T, Failure>;

impl From<ArgumentError> for Failure {
    fn from(error: ArgumentError) -> Self {
        Self::Native(error)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Native(error.into())
    }
}

impl From<napi::Error> for Failure {
    fn from(error: napi::Error) -> Self {
        Self::JavaScript(error)
    }
}

/// Calls the hook `handleEvent` from any thread. It does not keep the event loop alive.
#[derive(Clone)]
pub(crate) struct EventSender(Arc<ThreadsafeFunction<u32, (), u32, Status, false, true>>);

impl EventSender {
    /// The event that template ids were released. Any other is the token of a call that has ended.
    pub(crate) const TEMPLATES_RELEASED: u32 = 0;

    pub(crate) fn new(hooks: &Object) -> Result<Self> {
        let handle_event: Function<u32, ()> = hooks.get_named_property("handleEvent")?;
        Ok(Self(Arc::new(handle_event.build_threadsafe_function().weak::<true>().build()?)))
    }

    /// It has no effect once the JavaScript thread has ended.
    pub(crate) fn send_event(&self, event: u32) {
        self.0.call(event, ThreadsafeFunctionCallMode::NonBlocking);
    }
}

/// The interface `Hooks` of `lib/native.ts`.
pub(crate) struct Hooks<'env> {
    pub(crate) env: &'env Env,
    pub(crate) object: Object<'env>,
}

impl<'env> Hooks<'env> {
    pub(crate) fn get_hook<Arguments: JsValuesTupleIntoVec, Return: FromNapiValue>(
        &self,
        name: &str,
    ) -> Result<Function<'env, Arguments, Return>> {
        self.object.get_named_property_unchecked(name)
    }

    pub(crate) fn emit_warning(&self, message: String) -> Result<()> {
        self.get_hook::<_, Unknown>("emitWarning")?.call(message).map(drop)
    }

    /// The exception for `failure`.
    pub(crate) fn convert_failure(&self, failure: Failure) -> napi::Error {
        let (class_name, message, current_json) = match failure {
            Failure::JavaScript(error) => return error,
            Failure::Native(ArgumentError::WrongType(message)) => {
                ("TypeError".into(), message, None)
            }
            Failure::Native(ArgumentError::OutOfRange(message)) => {
                ("RangeError".into(), message, None)
            }
            Failure::Native(ArgumentError::Invalid(error)) => {
                let current_json = match &error {
                    Error::Conflict { current, .. } => Some(current.as_str().to_owned()),
                    Error::VersionConflict { current } => Some(current.to_string()),
                    _ => None,
                };
                (error.kind().get_class_name(), error.to_string(), current_json)
            }
        };
        let arguments = FnArgs::from((class_name, message, current_json));
        self.get_hook::<_, Unknown>("createError")
            .and_then(|create_error| create_error.call(arguments))
            .map_or_else(|error| error, napi::Error::from)
    }
}
