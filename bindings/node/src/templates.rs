//! Decoding entries. JavaScript keeps the decoded form of each cached entry as a template, which
//! every read copies. The entry holds only the template's id, and releases it when it is dropped.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use agemem_client::binding::EntryList;
use agemem_client::{EntryBody, Error};
use napi::bindgen_prelude::*;
use parking_lot::Mutex;

use crate::hooks::{EventSender, Fallible, Hooks};

/// The ids whose templates JavaScript has yet to delete.
struct ReleaseQueue {
    ids: Mutex<Vec<u32>>,
    events: EventSender,
}

/// Owns one id, of an entry's template or of a session's attachment.
pub(crate) struct TemplateGuard {
    pub(crate) id: u32,
    queue: Arc<ReleaseQueue>,
}

impl Drop for TemplateGuard {
    fn drop(&mut self) {
        let mut ids = self.queue.ids.lock();
        ids.push(self.id);
        if ids.len() == 1 {
            self.queue.events.send_event(EventSender::TEMPLATES_RELEASED);
        }
    }
}

/// The template ids of one JavaScript thread. No client, and so no entry, is shared between threads.
pub(crate) struct Templates {
    queue: Arc<ReleaseQueue>,
    free_ids: RefCell<Vec<u32>>,
    next_id: Cell<u32>,
}

/// The text of a JSON entry, or the data of a binary one.
fn convert_body<'env>(env: &'env Env, entry: &EntryBody) -> Fallible<Unknown<'env>> {
    if let Some(data) = entry.as_binary() {
        return Ok(BufferSlice::copy_from(env, data)?.into_unknown(env)?);
    }
    let text = str::from_utf8(entry)
        .map_err(|cause| Error::Invalid(format!("a stored entry is not UTF-8: {cause}")))?;
    Ok(text.into_unknown(env)?)
}

impl Templates {
    pub(crate) fn new(events: EventSender) -> Self {
        let queue = Arc::new(ReleaseQueue { ids: Mutex::default(), events });
        Self { queue, free_ids: RefCell::default(), next_id: Cell::new(0) }
    }

    /// The caller deletes these templates before the next read.
    pub(crate) fn take_released_ids(&self) -> Vec<u32> {
        let ids = std::mem::take(&mut *self.queue.ids.lock());
        self.free_ids.borrow_mut().extend(&ids);
        ids
    }

    pub(crate) fn allocate_id(&self) -> TemplateGuard {
        let free_id = self.free_ids.borrow_mut().pop();
        let id = free_id.unwrap_or_else(|| self.next_id.replace(self.next_id.get() + 1));
        TemplateGuard { id, queue: self.queue.clone() }
    }

    /// An array of new objects. Entries that have a template cost no N-API call.
    pub(crate) fn decode_items<'env>(
        &self,
        hooks: &Hooks<'env>,
        list: &EntryList,
    ) -> Fallible<Unknown<'env>> {
        if !list.is_cached() {
            let bodies = list.entries.iter().map(|entry| convert_body(hooks.env, entry));
            let bodies = bodies.collect::<Fallible<Vec<_>>>()?;
            return Ok(hooks.get_hook("decodeBodies")?.call(bodies)?);
        }
        let store_template = hooks.get_hook::<_, u32>("storeTemplate")?;
        let mut has_attached = false;
        let get_template_id = |entry: &EntryBody| {
            if let Some(template) = entry.get_decoded::<TemplateGuard>() {
                return Ok(template.id);
            }
            let template = self.allocate_id();
            let id = template.id;
            let arguments = FnArgs::from((id, convert_body(hooks.env, entry)?));
            let size_bytes = store_template.call(arguments)? as usize;
            entry.set_decoded(template, size_bytes + size_of::<TemplateGuard>());
            has_attached = true;
            Ok(id)
        };
        let ids = list.entries.iter().map(get_template_id).collect::<Fallible<Vec<_>>>();
        if has_attached {
            list.record_decoded();
        }
        let ids = Uint32ArraySlice::copy_from(hooks.env, ids?)?;
        Ok(hooks.get_hook("copyTemplates")?.call(ids)?)
    }
}
