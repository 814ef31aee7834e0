//! Converting the results of calls to JavaScript values.

use std::time::UNIX_EPOCH;

use agemem_client::binding::{EntryList, Value};
use napi::bindgen_prelude::*;

use crate::handle::Handle;
use crate::hooks::{Fallible, Hooks};
use crate::templates::Templates;

pub(crate) struct ResultConverter<'a, 'env> {
    pub(crate) hooks: &'a Hooks<'env>,
    pub(crate) templates: &'a Templates,
}

fn to_camel_case(name: &str) -> String {
    let mut words = name.split('_');
    let mut converted = words.next().unwrap_or_default().to_owned();
    for mut characters in words.map(str::chars) {
        converted.extend(characters.next().map(|initial| initial.to_ascii_uppercase()));
        converted.extend(characters);
    }
    converted
}

impl<'env> ResultConverter<'_, 'env> {
    pub(crate) fn convert_value(&self, value: Value) -> Fallible<Unknown<'env>> {
        let env = self.hooks.env;
        let parse_json = |json: &str| self.hooks.get_hook("parseJson")?.call(json);
        Ok(match value {
            Value::Null | Value::Unsupported(_) | Value::NewEntries(_) | Value::Fields(_) => {
                Null.into_unknown(env)
            }
            Value::Bool(flag) => flag.into_unknown(env),
            Value::Integer(number) => number.into_unknown(env),
            Value::Float(number) => number.into_unknown(env),
            Value::Text(text) => text.into_unknown(env),
            Value::Bytes(bytes) => BufferSlice::copy_from(env, bytes)?.into_unknown(env),
            Value::Blob(blob) => {
                let fields = vec![
                    ("serialized_type", blob.get_type().to_owned().into()),
                    ("data", blob.get_data().clone().into()),
                ];
                self.convert_record(fields)?.into_unknown(env)
            }
            Value::List(values) => {
                let values = values.into_iter().map(|value| self.convert_value(value));
                values.collect::<Fallible<Vec<_>>>()?.into_unknown(env)
            }
            Value::Cursor(cursor) => parse_json(cursor.as_str()),
            Value::Json(json) => parse_json(&json),
            Value::Time(time) => {
                let milliseconds = match time.duration_since(UNIX_EPOCH) {
                    Ok(since) => since.as_millis() as f64,
                    Err(error) => -(error.duration().as_millis() as f64),
                };
                env.create_date(milliseconds)?.into_unknown(env)
            }
            Value::Record(_, fields) => self.convert_record(fields)?.into_unknown(env),
            Value::Entries(list) => self.copy_bodies(&list),
            Value::Items(list) => Ok(self.templates.decode_items(self.hooks, &list)?),
            Value::Receiver(receiver) => {
                ToNapiValue::into_unknown(External::new(Handle::from_receiver(receiver)), env)
            }
        }?)
    }

    /// A record with entries also gets `items`: its decoded `model_input`, or else its entries.
    fn convert_record(&self, fields: Vec<(&str, Value)>) -> Fallible<Object<'env>> {
        let mut record = Object::new(self.hooks.env)?;
        let mut item_list = None;
        for (name, value) in fields {
            match value {
                Value::Entries(list) if name == "model_input" => item_list = Some(list),
                Value::Entries(list) => {
                    record.set(name, self.copy_bodies(&list)?)?;
                    item_list.get_or_insert(list);
                }
                value => record.set(to_camel_case(name), self.convert_value(value)?)?,
            }
        }
        if let Some(list) = item_list {
            record.set("items", self.templates.decode_items(self.hooks, &list)?)?;
        }
        Ok(record)
    }

    /// An array of buffers, which JavaScript cuts from one allocation.
    fn copy_bodies(&self, list: &EntryList) -> Result<Unknown<'env>> {
        let bodies: Vec<&[u8]> = list.entries.iter().map(|entry| &entry[..]).collect();
        let lengths: Vec<u32> = bodies.iter().map(|body| body.len() as u32).collect();
        self.hooks.get_hook("splitBuffer")?.call(FnArgs::from((
            BufferSlice::copy_from(self.hooks.env, bodies.concat())?,
            Uint32ArraySlice::copy_from(self.hooks.env, lengths)?,
        )))
    }
}
