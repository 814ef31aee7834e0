-- Gives each function the owner and privileges that it had. A new one gets those of `append`.
do $$
declare
    saved constant jsonb := current_setting('agemem.function_privileges');
    f record;
begin
    for f in
        select p.oid::regprocedure as signature, coalesce(saved -> p.proname::text, saved -> 'append') as privileges,
               (select string_agg(case a.grantee when 0 then 'public' else a.grantee::regrole::text end, ', ')
                  from aclexplode(coalesce(p.proacl, acldefault('f', p.proowner))) a) as default_grantees
          from pg_proc p where p.pronamespace = 'agemem'::regnamespace and saved ? 'append'
    loop
        execute format('revoke all on routine %1$s from %2$s; alter routine %1$s owner to %3$s; grant execute on routine %1$s to %4$s',
            f.signature, coalesce(f.default_grantees, 'public'), f.privileges ->> 'owner',
            coalesce((select string_agg(grantee, ', ') from jsonb_array_elements_text(f.privileges -> 'grantees') grantee), f.privileges ->> 'owner'));
    end loop;
end $$;
