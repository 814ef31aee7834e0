//! The TTL policy that the environment gives the TTL functions.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::str::FromStr;

use agemem_client::{Error, Result};
use agemem_core::ttl::{MAX_SECS, Policy};

const MAX_MULTIPLIER: f64 = 1000.0;

/// Environment variables by name.
struct Variables(HashMap<String, String>);

impl Variables {
    /// `None` if the variable is not set or is empty.
    fn get_text(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|text| text.trim()).filter(|text| !text.is_empty())
    }

    fn parse_number<T: FromStr + PartialOrd + std::fmt::Display>(
        &self,
        name: &str,
        range: RangeInclusive<T>,
        default: T,
    ) -> Result<T> {
        let Some(text) = self.get_text(name) else { return Ok(default) };
        text.parse().ok().filter(|number| range.contains(number)).ok_or_else(|| {
            let (min, max) = range.into_inner();
            Error::Invalid(format!("{name}={text:?} must be a number from {min} to {max}"))
        })
    }

    fn parse_flag(&self, name: &str, default: bool) -> Result<bool> {
        match self.get_text(name).map(str::to_ascii_lowercase).as_deref() {
            None => Ok(default),
            Some("1" | "true" | "yes" | "on") => Ok(true),
            Some("0" | "false" | "no" | "off") => Ok(false),
            Some(text) => Err(Error::Invalid(format!("{name}={text:?} must be true or false"))),
        }
    }
}

/// The default policy, with the settings that the module also takes from its environment.
pub(crate) fn read_policy(variables: HashMap<String, String>) -> Result<Policy> {
    let (variables, default) = (Variables(variables), Policy::DEFAULT);
    let parse_seconds = |name, default| variables.parse_number(name, 1..=MAX_SECS, default);
    let parse_weight = |name, default| variables.parse_number(name, 0.0..=MAX_MULTIPLIER, default);
    let max_secs = parse_seconds("MAX_TTL_SECONDS", default.max_secs)?;
    let min_secs = parse_seconds("MIN_TTL_SECONDS", default.min_secs)?;
    if min_secs > max_secs {
        let message = format!("MIN_TTL_SECONDS={min_secs} exceeds MAX_TTL_SECONDS={max_secs}");
        return Err(Error::Invalid(message));
    }
    Ok(Policy {
        enabled: variables.parse_flag("REDIS_TTL_ENABLED", default.enabled)?,
        base_secs: parse_seconds("BASE_TTL_SECONDS", default.base_secs)?,
        min_secs,
        max_secs,
        importance_multiplier: parse_weight(
            "IMPORTANCE_MULTIPLIER",
            default.importance_multiplier,
        )?,
        access_multiplier: parse_weight("ACCESS_BONUS_MULTIPLIER", default.access_multiplier)?,
        decay: variables.parse_flag("DECAY_AWARE_TTL", default.decay)?,
        ..default
    })
}
