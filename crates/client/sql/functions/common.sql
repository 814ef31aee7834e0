-- Versions, cursors and errors.
--
-- A tenant of '' is no tenant. Every change of a session first locks its row. Planner settings on
-- a function keep a plan that was made on a small table from scanning a large one.
--
--   AG001  conflict; the detail is the current cursor or version
--   AG002  the history at a cursor is no longer stored
--   AG003  an entry id is stored with other content; the detail is the id
--   AG004  another attempt of this append may have stored it
--   AG005  a memory does not exist; the detail is its id
--   AG006  the memories to consolidate have different owners
--   AG007  the session or memory has another owner, or none
--   AG008  the write was sent before an erasure: see scope.sql
--   AG009  an entry does not exist; the detail is its id
--   22023  a parameter is not valid

-- Microseconds of the clock, raised where needed to exceed `previous`.
create function agemem.next_version(previous bigint) returns bigint language sql volatile
return greatest(previous + 1, (date_part('epoch', clock_timestamp()) * 1e6)::bigint);

create function agemem.to_activity_bucket(instant timestamptz) returns bigint language sql stable
return floor(date_part('epoch', instant) / 4);

create function agemem.start_chain(tenant text, id text) returns bytea language sql stable
return substr(sha256(convert_to(length(tenant)::text || ':' || tenant || id, 'UTF8')), 1, 16);

create function agemem.extend_chain(chain bytea, digest bytea) returns bytea language sql immutable
return substr(sha256(chain || digest), 1, 16);

create function agemem.make_cursor(
    id text, epoch bigint, seq bigint = 0, chain bytea = '', digest bytea = '', entry_id text = null,
    counted boolean = false, pinned_count integer = 0, summary_count bigint = 0, rewritten_seq bigint = 0
) returns text language sql stable
return '{"backend":"postgres","sessionId":' || to_json(id)::text || ',"seq":' || seq::text
    || coalesce(',"entryId":' || to_json(entry_id)::text, '')
    || ',"rawSha256":"' || encode(digest, 'hex') || '","epoch":' || epoch::text
    || ',"chain":"' || encode(chain, 'hex') || case when counted then '","counted":true' else '"' end
    || case when pinned_count > 0 then ',"pinned":' || pinned_count::text else '' end
    || case when summary_count > 0 then ',"summary":' || summary_count::text else '' end
    || case when rewritten_seq > 0 then ',"rewritten":' || rewritten_seq::text else '' end || '}';

-- The entry at `seq`, if there is one. The planner inlines it. With an equality in place of the
-- order, a plan that was made on a small table can scan the session through the index on the ids.
create function agemem.get_entry(sid bigint, seq bigint) returns setof agemem.entries language sql stable as $$
    select * from (select * from agemem.entries x where x.sid = $1 and x.seq >= $2 order by x.seq limit 1) e where e.seq = $2
$$;

-- The cursor of the history up to `seq`, in the session's current epoch.
create function agemem.get_cursor_at(sid bigint, seq bigint) returns text language plpgsql stable
set enable_seqscan = off as $$
begin
    return (
        select case when e.seq is null then agemem.make_cursor(s.id, s.epoch) else agemem.make_cursor(
                   s.id, s.epoch, e.seq, e.chain, sha256(e.body), e.id, s.counted,
                   width_bucket(e.seq, s.pinned_seqs), least(s.summary_count, e.seq), least(s.rewritten_seq, e.seq)) end
          from agemem.sessions s left join agemem.get_entry(get_cursor_at.sid, get_cursor_at.seq) e on true
         where s.sid = get_cursor_at.sid);
end $$;

-- The seq of the cursor `at` if the session's history starts with the history at `at`, else null.
create function agemem.resolve_cursor_seq(sid bigint, at text) returns bigint language plpgsql stable
set enable_seqscan = off as $$
declare
    fields constant json := at;
    cursor_seq constant bigint := fields ->> 'seq';
begin
    if cursor_seq = 0 or exists (
        select from agemem.get_entry(resolve_cursor_seq.sid, cursor_seq) e where encode(e.chain, 'hex') = fields ->> 'chain'
    ) then
        return cursor_seq;
    end if;
    return null;
end $$;

-- As `resolve_cursor_seq`, but raises AG002 in place of null.
create function agemem.require_cursor_seq(sid bigint, at text) returns bigint language plpgsql stable as $$
declare
    cursor_seq constant bigint := agemem.resolve_cursor_seq(sid, at);
begin
    if cursor_seq is null then
        raise 'the history at this cursor is no longer stored' using errcode = 'AG002';
    end if;
    return cursor_seq;
end $$;

create function agemem.get_cursor_epoch(cursor text) returns bigint language sql immutable
return coalesce((cursor::json ->> 'epoch')::bigint, 0);

-- Raises AG001 unless `expected` is null or names the same history as `current`.
create function agemem.check_cursor(current text, expected text) returns void language plpgsql stable as $$
begin
    if expected <> current and exists (
        select from unnest(array['epoch', 'seq', 'chain']) field
         where expected::json ->> field is distinct from current::json ->> field
    ) then
        raise 'the session is not at the expected cursor' using errcode = 'AG001', detail = current;
    end if;
end $$;

-- Tags cached data. Only the start time tells a server from a copy of its data directory, so the
-- identity also changes with a restart.
create function agemem.get_database_identity() returns text language sql stable as $$
    select encode(substr(sha256(convert_to(concat_ws(':',
        (select oid from pg_database where datname = current_database()), 'agemem.sessions'::regclass::oid,
        extract(epoch from pg_postmaster_start_time())), 'UTF8')), 1, 8), 'hex')
$$;
