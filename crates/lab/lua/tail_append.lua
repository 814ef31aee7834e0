-- The peer of CTX.APPEND_CURSOR. Keys: the cursor's hash, the list. Arguments: cursor, entries.
local state, list = KEYS[1], KEYS[2]
local text = string.match(ARGV[1], '"seq":(%d+)')
local ahead = text - (redis.call('HGET', state, 'seq') or 0)
if ahead < 1 then return 'stale' end
local outcome = 'extended'
if ahead ~= #ARGV - 1 then
  outcome = 'reset'
  redis.call('DEL', list)
end
local length = redis.call('RPUSH', list, unpack(ARGV, 2))
if length > 256 then redis.call('LTRIM', list, '-200', '-1') end
redis.call('HSET', state, 'seq', text, 'json', ARGV[1])
for _, key in ipairs(KEYS) do redis.call('EXPIRE', key, '300') end
return outcome
