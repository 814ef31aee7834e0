-- The client's input rules, for callers that use the SQL functions directly.

-- Raises 22023 unless `value` has 1 to 512 bytes. `optional` allows null.
create function agemem.check_name(parameter text, value text, optional boolean = false) returns void
language plpgsql immutable as $$
begin
    if not coalesce(octet_length(value) between 1 and 512, optional) then
        raise '% must be 1 to 512 bytes long, but has %', parameter, coalesce(octet_length(value)::text, 'the value null')
            using errcode = '22023';
    end if;
end $$;

create function agemem.check_names(tenant text, id text, owner text) returns void
language plpgsql immutable as $$
begin
    if tenant is distinct from '' then
        perform agemem.check_name('tenant', tenant);
    end if;
    perform agemem.check_name('id', id), agemem.check_name('owner', owner, optional => true);
end $$;

-- Raises 22023 unless `body` is one JSON value that every client can decode.
create function agemem.check_json(parameter text, body bytea) returns void language plpgsql stable
set standard_conforming_strings = on as $$
declare
    structure text;
begin
    if not coalesce(octet_length(body) between 1 and 67108864, false) then
        raise '% must be 1 byte to 64 MiB long, but has % bytes', parameter, coalesce(octet_length(body), 0)
            using errcode = '22023';
    end if;
    begin
        structure := convert_from(body, 'UTF8')::json;
    exception when data_exception or program_limit_exceeded then
        raise '% is not one JSON value in UTF-8', parameter using errcode = '22023';
    end;
    if octet_length(body) <= 400 then
        return;
    end if;
    structure := regexp_replace(replace(replace(structure, '\\', ''), '\"', ''), '"[^"]*"', '', 'g');
    if strpos(translate(structure, '123456789', '000000000'), repeat('0', 4301)) > 0 then
        raise '% has a number of more than 4300 digits', parameter using errcode = '22023';
    end if;
    -- Each pass removes the innermost level.
    structure := translate(regexp_replace(structure, '[^][{}]+', '', 'g'), '{}', '[]');
    for depth in 1..200 loop
        structure := replace(structure, '[]', '');
        exit when structure = '';
    end loop;
    if structure <> '' then
        raise '% is nested deeper than 200 levels', parameter using errcode = '22023';
    end if;
end $$;

-- A body that starts with a NUL byte is a binary entry, and any other is JSON.
create function agemem.check_entries(ids text[], bodies bytea[], tokens integer[]) returns void
language plpgsql stable as $$
declare
    entry record;
    total_bytes bigint := 0;
begin
    if coalesce(cardinality(ids), 0) <> coalesce(cardinality(bodies), 0) or cardinality(tokens) <> cardinality(bodies)
        or array_ndims(ids) > 1 or array_ndims(bodies) > 1 or array_ndims(tokens) > 1
        or array_lower(ids, 1) <> 1 or array_lower(tokens, 1) <> 1
    then
        raise 'ids, bodies and tokens must be one-dimensional arrays of the same length, indexed from 1'
            using errcode = '22023';
    end if;
    for entry in select * from unnest(ids, bodies, tokens) with ordinality e(id, body, tokens, index) loop
        perform agemem.check_name(format('ids[%s]', entry.index), entry.id);
        if not coalesce(substr(entry.body, 1, 1) = decode('00', 'hex') and octet_length(entry.body) - 1 <= 67108864, false) then
            perform agemem.check_json(format('bodies[%s]', entry.index), entry.body);
        end if;
        total_bytes := total_bytes + octet_length(entry.body) - (get_byte(entry.body, 0) = 0)::integer;
        if entry.tokens < 0 then
            raise 'tokens[%]=% must not be negative', entry.index, entry.tokens using errcode = '22023';
        elsif entry.index > 1000000 or total_bytes > 268435456 then
            raise 'bodies exceeds the limit of 1,000,000 entries and 256 MiB' using errcode = '22023';
        end if;
    end loop;
end $$;

create function agemem.check_pinned_count(pinned_count integer) returns void language plpgsql immutable as $$
begin
    if pinned_count > 10000 then
        raise 'a session holds at most 10,000 pinned entries' using errcode = '22023';
    end if;
end $$;
