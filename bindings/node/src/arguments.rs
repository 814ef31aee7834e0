//! Converting JavaScript values to the arguments of calls.

use agemem_client::binding::{ArgumentError, Arguments, MAX_ARGUMENT_DEPTH, Value};
use agemem_client::checkpoint::Blob;
use agemem_client::{Bytes, Error, NewEntry};
use napi::JsString;
use napi::bindgen_prelude::*;

use crate::hooks::Fallible;

const MAX_SAFE_INTEGER: f64 = 9_007_199_254_740_991.0;

/// Rejects lone surrogates, which Node would replace, so that two ids could name one session.
fn convert_text(value: Unknown) -> Fallible<String> {
    let text = String::from_unknown(value)?;
    if text.contains(char::REPLACEMENT_CHARACTER) {
        let units = JsString::from_unknown(value)?.into_utf16()?;
        if char::decode_utf16(units.as_slice().iter().copied()).any(|decoded| decoded.is_err()) {
            let message = "a string argument holds a lone surrogate, which UTF-8 cannot encode";
            return Err(Error::Invalid(message.into()).into());
        }
    }
    Ok(text)
}

fn convert_bytes(value: Unknown) -> Result<Bytes> {
    Ok(match value.get_type()? {
        ValueType::String => String::from_unknown(value)?.into(),
        _ => Bytes::copy_from_slice(&Uint8ArraySlice::from_unknown(value)?),
    })
}

/// `value` is an `EncodedEntry` of `lib/encoding.ts`.
fn convert_entry(value: Unknown) -> Fallible<NewEntry> {
    if value.get_type()? == ValueType::String || value.is_typedarray()? {
        return Ok(NewEntry::new(convert_bytes(value)?));
    }
    let fields = Object::from_unknown(value)?;
    let body = convert_bytes(fields.get_named_property("body")?)?;
    let is_binary: bool = fields.get_named_property("binary")?;
    let mut entry = if is_binary { NewEntry::from_binary(&body) } else { NewEntry::new(body) };
    entry.id = fields.get("id")?.map(convert_text).transpose()?;
    entry.tokens = fields.get("tokens")?;
    entry.pinned = fields.get_named_property("pinned")?;
    Ok(entry)
}

/// An object is bytes, a blob, or what `lib/calls.ts` or `lib/encoding.ts` has encoded.
fn convert_object(value: Unknown, depth: usize) -> Fallible<Value> {
    if value.is_typedarray()? {
        let reject_array = |_| ArgumentError::WrongType("bytes must be a Uint8Array".into());
        return Ok(Value::Bytes(convert_bytes(value).map_err(reject_array)?));
    }
    let object = Object::from_unknown(value)?;
    Ok(if let Some(entries) = object.get::<Array>("encodedEntries")? {
        Value::NewEntries(convert_elements(&entries, convert_entry)?)
    } else if let Some(pairs) = object.get::<Array>("encodedFields")? {
        Value::Fields(convert_fields(&pairs, depth + 1)?)
    } else if let Some(type_name) = object.get::<String>("serializedType")? {
        Value::Blob(Blob::new(&type_name, convert_bytes(object.get_named_property("data")?)?))
    } else {
        Value::Unsupported("an object".into())
    })
}

/// It reserves no memory for the length of `array`, which may be sparse.
fn convert_elements<T>(
    array: &Array,
    convert_element: impl Fn(Unknown) -> Fallible<T>,
) -> Fallible<Vec<T>> {
    let (length, max_length) = (array.len() as usize, NewEntry::MAX_PER_CALL);
    if length > max_length {
        let message =
            format!("an array has {length} elements, more than the limit of {max_length}");
        return Err(Error::Invalid(message).into());
    }
    (0..array.len()).map(|index| convert_element(array.get_element(index)?)).collect()
}

fn convert_value(value: Unknown, depth: usize) -> Fallible<Value> {
    Ok(match value.get_type()? {
        ValueType::Undefined | ValueType::Null => Value::Null,
        ValueType::String => Value::Text(convert_text(value)?),
        ValueType::Boolean => Value::Bool(bool::from_unknown(value)?),
        ValueType::Number => match f64::from_unknown(value)? {
            number if number.fract() == 0.0 && number.abs() <= MAX_SAFE_INTEGER => {
                Value::Integer(number as i64)
            }
            number => Value::Float(number),
        },
        ValueType::Object if depth > MAX_ARGUMENT_DEPTH => {
            return Err(ArgumentError::WrongType(format!(
                "an argument has more than {MAX_ARGUMENT_DEPTH} levels"
            ))
            .into());
        }
        ValueType::Object if value.is_array()? => {
            Value::List(convert_elements(&Array::from_unknown(value)?, |element| {
                convert_value(element, depth + 1)
            })?)
        }
        ValueType::Object => convert_object(value, depth)?,
        other => Value::Unsupported(format!("a {}", other.to_string().to_lowercase())),
    })
}

/// `pairs` alternates names and values, as `listArguments` of `lib/calls.ts` builds it.
fn convert_fields(pairs: &Array, depth: usize) -> Fallible<Vec<(String, Value)>> {
    let convert_pair = |index: u32| {
        let name = convert_text(pairs.get_element(2 * index)?)?;
        Ok((name, convert_value(pairs.get_element(2 * index + 1)?, depth)?))
    };
    (0..pairs.len() / 2).map(convert_pair).collect()
}

pub(crate) fn convert_arguments(pairs: &Array) -> Fallible<Arguments> {
    convert_fields(pairs, 0).map(Arguments)
}
