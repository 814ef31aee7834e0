-- The peer of AGEMEM.SET. Key: the memory. Arguments: value, importance, type.
local key, kind, hours = KEYS[1], ARGV[3], 24
if kind == 'semantic' then hours = 48 elseif kind == 'working' then hours = 6 elseif kind == 'procedural' then hours = 72 end
local seconds = hours * (3240 + 720 * math.random()) * (1 + ARGV[2] * 1.5)
if seconds > 604800 then seconds = 604800 elseif seconds < 300 then seconds = 300 end
seconds = seconds - seconds % 1
redis.call('HSET', key, 'v', ARGV[1], 'i', ARGV[2], 't', kind, 'n', '0')
redis.call('EXPIRE', key, string.format('%d', seconds))
return seconds
