//! Options and conversions that several commands share.

use agemem_core::Millis;
use agemem_core::ttl::{Importance, MemoryAttributes, MemoryType};

use crate::host::{Args, Kind, Param, Result};

pub(super) const VERSION: Param = Param::option("VERSION", "version", Kind::Integer);
pub(super) const IMPORTANCE: Param = Param::option("IMPORTANCE", "importance", Kind::Number);
pub(super) const TYPE: Param = Param::option("TYPE", "type", Kind::Text);
pub(super) const ACCESSES: Param = Param::option("ACCESSES", "count", Kind::Integer);
pub(super) const TTL: Param = Param::option("TTL", "seconds", Kind::Integer);
pub(super) const AGE: Param = Param::option("AGE", "days", Kind::Number);
pub(super) const HALFLIFE: Param = Param::option("HALFLIFE", "days", Kind::Number);

/// Parses the value of `IMPORTANCE`, `TYPE`, `ACCESSES`, `AGE` or `HALFLIFE`.
pub(super) fn parse_attribute(
    option: &str,
    args: &mut Args,
    attributes: &mut MemoryAttributes,
) -> Result<()> {
    match option {
        "IMPORTANCE" => attributes.importance = Importance::new(args.next_number(0.0..=1.0)?)?,
        "TYPE" => attributes.kind = MemoryType::parse(args.next_bytes()?)?,
        "ACCESSES" => attributes.accesses = args.next_integer(0..=u32::MAX.into())? as u32,
        "AGE" => attributes.age_days = args.next_number(0.0..=1e6)?,
        "HALFLIFE" => attributes.half_life_days = args.next_number(1e-6..=1e6)?,
        _ => unreachable!("{option} is declared but not read"),
    }
    Ok(())
}

/// Rounds to the nearest second, as `TTL` does.
pub(super) fn round_to_secs(duration: Millis) -> u64 {
    (duration + 500) / 1000
}
