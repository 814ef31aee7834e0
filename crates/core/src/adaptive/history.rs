//! The last use and the access count of each key, in six bytes that outlast the key's expiry.
//!
//! The table is 8-way set-associative. A new key replaces the one with the longest idle time
//! relative to its count, which favors keys that are likely to be reused.

use super::class::{Class, GROUP_COUNT};
use crate::Millis;
use crate::ttl::Policy;

const WAYS: usize = 8;
/// A higher count protects a slot no further. Otherwise keys that were once popular fill the table,
/// and the keys of a new loop are replaced before their first reuse is seen.
const MAX_PROTECTED_COUNT: f32 = 4.0;

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Slot {
    /// Twelve bits of the key's hash, then its group. 0 is an empty slot.
    tag: u16,
    /// The low 24 bits of the clock at its last use. After a wrap, an old key only appears recent.
    last_used: [u8; 3],
    /// Three times its access count, with decay.
    count: u8,
}

/// A timestamp with a resolution of 1/64 of the minimum TTL.
#[derive(Debug, Clone, Copy)]
pub(super) struct Clock {
    steps: u32,
    step: f32,
}

impl Clock {
    pub(super) fn new(now: Millis, policy: &Policy) -> Self {
        let step = policy.min_secs * 1000 / 64;
        Self { steps: (now / step) as u32, step: step as f32 }
    }
}

impl Slot {
    pub(super) fn get_idle_time(&self, now: Clock) -> f32 {
        let [low, middle, high] = self.last_used;
        (now.steps.wrapping_sub(u32::from_le_bytes([low, middle, high, 0])) & 0xFF_FFFF) as f32
            * now.step
    }

    pub(super) fn count(&self) -> f32 {
        f32::from(self.count) / 3.0
    }

    pub(super) fn group(&self) -> usize {
        usize::from(self.tag & 15)
    }

    pub(super) fn class(&self) -> Class {
        Class::new(self.group(), self.count())
    }
}

/// The slot of a key, or the one that it would replace.
pub(super) struct SlotLookup {
    index: usize,
    fingerprint: u16,
    /// Whether the slot is the key's own.
    pub(super) is_found: bool,
}

#[derive(Debug)]
pub(super) struct History {
    slots: Vec<Slot>,
    /// The number of leading slots whose reuse is measured.
    sampled: usize,
}

impl History {
    pub(super) fn new(keys: usize, sampled: usize) -> Self {
        const { assert!(GROUP_COUNT <= 16) };
        let len = keys.next_multiple_of(WAYS).max(WAYS);
        Self { slots: vec![Slot::default(); len], sampled: sampled.min(len) }
    }

    pub(super) fn len(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn find_slot(&self, hash: u64, now: Clock) -> SlotLookup {
        let first = (((hash >> 32) * (self.len() / WAYS) as u64) >> 32) as usize * WAYS;
        let (set, fingerprint) = (&self.slots[first..first + WAYS], (hash as u16 >> 4).max(1));
        if let Some(way) = set.iter().position(|slot| slot.tag >> 4 == fingerprint) {
            return SlotLookup { index: first + way, fingerprint, is_found: true };
        }
        let get_eviction_score = |slot: &Slot| {
            if slot.tag == 0 {
                f32::MAX
            } else {
                slot.get_idle_time(now) / slot.count().min(MAX_PROTECTED_COUNT).powi(2)
            }
        };
        // The bits of floats that are not negative sort as the floats do.
        let way = (0..WAYS).max_by_key(|way| get_eviction_score(&set[*way]).to_bits()).unwrap_or(0);
        SlotLookup { index: first + way, fingerprint, is_found: false }
    }

    pub(super) fn get(&self, lookup: &SlotLookup) -> Option<Slot> {
        Some(self.slots[lookup.index]).filter(|slot| slot.tag != 0)
    }

    pub(super) fn put(
        &mut self,
        lookup: &SlotLookup,
        now: Clock,
        group: usize,
        count: f32,
    ) -> Class {
        let [low, middle, high, _] = now.steps.to_le_bytes();
        let slot = Slot {
            tag: lookup.fingerprint << 4 | group as u16,
            last_used: [low, middle, high],
            count: (count * 3.0 + 0.5) as u8,
        };
        self.slots[lookup.index] = slot;
        slot.class()
    }

    pub(super) fn is_sampled(&self, lookup: &SlotLookup) -> bool {
        lookup.index < self.sampled
    }

    pub(super) fn iter_sampled_slots(&self) -> impl Iterator<Item = &Slot> {
        self.slots[..self.sampled].iter().filter(|slot| slot.tag != 0)
    }
}
