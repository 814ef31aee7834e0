-- Drops every function, since a changed signature would leave an overload. An application's view on
-- one makes this fail, and is not dropped. It saves the privileges for restore_privileges.sql.
do $$
declare
    signatures constant text := (
        select string_agg(oid::regprocedure::text, ', ') from pg_proc where pronamespace = 'agemem'::regnamespace);
    dependents text;
begin
    perform set_config('agemem.function_privileges', coalesce(jsonb_object_agg(p.proname, jsonb_build_object(
               'owner', p.proowner::regrole::text,
               'grantees', array(select case a.grantee when 0 then 'public' else a.grantee::regrole::text end
                                   from aclexplode(coalesce(p.proacl, acldefault('f', p.proowner))) a))), '{}')::text, true)
       from pg_proc p where p.pronamespace = 'agemem'::regnamespace;
    if signatures is not null then
        execute 'drop routine ' || signatures;
    end if;
exception when dependent_objects_still_exist then
    get stacked diagnostics dependents = pg_exception_detail;
    raise 'first drop the objects that depend on its functions: %', dependents;
end $$;
