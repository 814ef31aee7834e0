-- The peer of AGEMEM.GET. Key: the memory.
local key = KEYS[1]
local found = redis.call('HGET', key, 'v')
if found then
  local count, factor = redis.call('HINCRBY', key, 'n', '1'), 3.8
  if count < 31 then
    local doublings = math.log(count + 1) * 1.442695
    factor = 1 + doublings * (doublings + 1) / 10
  end
  local millis = redis.call('PTTL', key) * factor
  redis.call('PEXPIRE', key, millis < 604800000 and string.format('%d', millis) or '604800000')
end
return found
